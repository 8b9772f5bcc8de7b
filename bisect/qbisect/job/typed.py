"""What `qbisect.run` returns, for type checkers and editors. docs/results.md describes each key."""

from typing import Any, TypedDict


class Result(TypedDict):
    """The content of result.json: a plain dict. It has more keys than these, which every result has."""

    format_version: int
    verdict: str
    summary: str
    verified: bool
    target: str
    models: dict[str, Any]
    metric: dict[str, Any]
    scores: list[dict[str, Any]]
    culprits: list[dict[str, Any]]
    overrides: list[dict[str, Any]]
    plan: dict[str, Any]
    builds: list[dict[str, Any]]
    notes: list[str]
    files: list[str]
