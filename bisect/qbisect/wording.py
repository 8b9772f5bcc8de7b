"""Sentences and numbers as the page, the terminal and the verdict say them, in the job's language."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.resources import files

from qbisect.errors import InputError

MISSING = "\N{EN DASH}"
FINE_UNDER = 0.025  # the usual limits of a drop are 1% and 2%
PLACEHOLDER = re.compile(r"\{\d+\}")

_language = ContextVar("language", default="en")


@contextmanager
def speaking(language: str) -> Iterator[None]:
    """Inside, `tr` gives this language, and so do the errors that come out."""
    before = _language.set(language)
    try:
        yield
    except InputError as error:
        error.args = (translated(str(error)),)
        raise
    finally:
        _language.reset(before)


@cache
def catalogue(language: str, table: str = "sentences") -> Mapping[str, str]:
    """Translations, by their English: of the `sentences` that `tr` gets, or of the messages of `errors`."""
    if language == "en":
        return {}
    return tomllib.loads(files("qbisect").joinpath(f"wording_{language}.toml").read_text("utf-8"))[table]


def tr(sentence: str, /, **values: object) -> str:
    """A sentence for the report or the summary. It is a literal, so that a catalogue can list them all."""
    return catalogue(_language.get()).get(sentence, sentence).format(**values)


def translated(message: str) -> str:
    """An error's message is made without a language, as on a worker. So its parts are found by their templates."""
    known = catalogue(_language.get(), "errors")
    for template in sorted(known, key=len, reverse=True):  # a short one may fit a part of a longer one
        pattern = "(.*?)".join(map(re.escape, PLACEHOLDER.split(template)))
        for found in re.finditer(pattern, message, re.DOTALL):
            values = [value for _, value in sorted(zip(PLACEHOLDER.findall(template), found.groups(), strict=True))]
            message = message.replace(found[0], known[template].format(*values))
    return message


def number(value: float | None, form: str = ".1f", per: float = 1) -> str:
    return MISSING if value is None else format(value / per, form)


def figure(value: float | None, unit: str) -> str:
    """A value of the run's metric."""
    return f"{value:.1f} {unit}" if unit and value is not None else number(value, "#.4g")


def percent(share: float | None) -> str:
    """A small one gets a second decimal, or a drop of 1.04% would look like its limit of 1%."""
    if share is None or abs(share) >= FINE_UNDER:
        return number(share, ".1%")
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}".replace("0%", "%")


def span(bounds: Sequence[float]) -> str:
    return between(f"{bounds[0]:.3g}", f"{bounds[1]:.3g}")


def between(low: str, high: str) -> str:
    return tr("{low} to {high}", low=low, high=high)
