"""Two runs side by side, on the terminal, in the language of the first."""

from collections.abc import Iterator
from pathlib import Path

from qbisect import schema
from qbisect.report import ledger, terms
from qbisect.report.answer import answer
from qbisect.report.terminal import plain, show, table
from qbisect.wording import MISSING, speaking, tr

SHOWN = 20  # of the names that came or went


def compare(folders: tuple[Path, Path], first: schema.Result, second: schema.Result) -> None:
    with speaking(first.lang):
        sides = [_rows(first), _rows(second)]
        rows = ([title, *(side.get(title, MISSING) for side in sides)] for title in sides[0] | sides[1])
        lines = [
            *_differences(tr("Culprits"), _culprits(first), _culprits(second), folders),
            *_differences(tr("Overrides"), _overrides(first), _overrides(second), folders),
        ]
        show([table(["", *folders], rows), plain(_warning(first, second), "yellow"), *map(plain, lines)])


def _rows(result: schema.Result) -> dict[str, str]:
    said = answer(result, Path())
    rows = {
        tr("Can I ship?"): said.said.value,
        tr("verdict"): result.verdict,
        tr("model"): result.models.quantized,
        tr("target"): result.target,
    }
    for index, title in enumerate(said.figures.columns):
        for model, cells in said.figures.rows:
            if cells[index].value not in ("", MISSING):
                rows[f"{title}, {terms.model(model)}"] = f"{cells[index].value} {cells[index].remark}".strip()
    for change in ledger.changes(result):
        rows[f"{tr('plan')}: {terms.remedy(change.remedy)}"] = tr("layers: {count}", count=len(change.nodes))
    return rows


def _warning(first: schema.Result, second: schema.Result) -> str:
    ours, theirs = ({(s.count, s.basis) for s in run.scores if s.samples == "holdout"} for run in (first, second))
    if first.metric.name != second.metric.name:
        return tr("The runs have different metrics, so their scores do not compare.")
    if ours != theirs:
        return tr("The runs were measured on different samples or in different ways, so their scores may not compare.")
    return ""


def _culprits(result: schema.Result) -> list[str]:
    return [f"{culprit.node} ({terms.cause(culprit.cause)})" for culprit in result.culprits]


def _overrides(result: schema.Result) -> list[str]:
    return [
        tr("{node} ({remedy}, {bits} bits)", node=each.node, remedy=each.remedy, bits=each.bits)
        for each in result.overrides
    ]


def _differences(title: str, first: list[str], second: list[str], folders: tuple[Path, Path]) -> Iterator[str]:
    yield tr("{title}: {count} in both runs.", title=title, count=len(set(first) & set(second)))
    for sign, folder, own, other in (("-", folders[0], first, second), ("+", folders[1], second, first)):
        if only := [entry for entry in dict.fromkeys(own) if entry not in other]:
            yield "  " + tr("Only in {folder}:", folder=folder)
            yield from (f"    {sign} {entry}" for entry in only[:SHOWN])
            if len(only) > SHOWN:
                yield "    " + tr("and {count} more", count=len(only) - SHOWN)
