"""What the command prints. Users' names are printed as text: no markup, and no control characters."""

import shlex
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from qbisect import schema
from qbisect.job.output_folder import REPORT
from qbisect.job.progress import Progress, Status
from qbisect.report import figures, ledger, terms
from qbisect.report.answer import Answer, answer
from qbisect.wording import percent, speaking, tr

PROGRESS_MARK = "progress: "  # starts each line that stands in for the bar in a log
LOG_EVERY_S = 10.0
SHOWN_CULPRITS = 3
COLOURS = {"yes": "green", "not_yet": "yellow", "no": "red"}


def plain(value: object, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value)), style=style)


def say(message: object, style: str = "", error: bool = False) -> None:
    Console(stderr=error, soft_wrap=True).print(plain(message, style))


def showing_progress() -> AbstractContextManager[Progress]:
    return _bar() if sys.stderr.isatty() else _log()


@contextmanager
def _bar() -> Iterator[Progress]:
    stage, left = TextColumn("{task.description:<20}", markup=False), TextColumn("{task.fields[left]}")
    columns = (stage, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), left)
    with Bar(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(_stage(Status()), total=1, left="")
        yield Progress(lambda now: bar.update(task, description=_stage(now), completed=now.share, left=_left(now)))


@contextmanager
def _log() -> Iterator[Progress]:
    """A line for each stage, and one now and then: a single build can take minutes, and must not look like a hang."""
    start, latest, finished = time.monotonic(), Status(), threading.Event()

    def write(now: Status) -> None:
        parts = (f"{now.share:.0%} {_stage(now)}", f"{_duration(time.monotonic() - start)} so far", _left(now))
        print(f"{PROGRESS_MARK}{', '.join(filter(None, parts))}\n", end="", file=sys.stderr, flush=True)

    def show(now: Status) -> None:
        nonlocal latest
        before, latest = latest, now
        if now.stage != before.stage:
            write(now)

    def repeat() -> None:
        while not finished.wait(LOG_EVERY_S):
            write(latest)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield Progress(show)
    finally:
        finished.set()
        thread.join()


def _stage(now: Status) -> str:
    return now.stage if now.round == 1 else f"{now.stage} (round {now.round})"


def _left(now: Status) -> str:
    return "" if now.seconds_left is None else f"about {_duration(now.seconds_left)} left"


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def conclude(result: schema.Result, folder: Path) -> int:
    """Print a result that lies in this folder, and return the exit status for it."""
    with speaking(result.lang):
        said = answer(result, folder)
        show([*_answer(result, said), *_details(result, folder)])
    return 0 if result.verdict in ("healthy", "fixed") else 1


def show(parts: Iterable[Text | Table]) -> None:
    console = Console()
    with suppress(SystemExit):  # rich exits when a reader such as `head` closes the pipe
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, Text))  # a path or a command must stay on one line


def table(columns: Sequence[object], rows: Iterable[Sequence[str | Text]]) -> Table:
    drawn = Table(box=None, pad_edge=False)
    for column in columns:
        drawn.add_column(plain(column), overflow="fold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return drawn


def _answer(result: schema.Result, said: Answer) -> Iterator[Text | Table]:
    ship = plain(f"{said.said.value}  ", f"bold {COLOURS[said.ship]}")
    yield plain(f"\n{tr('Can I ship?')}  ") + ship + plain(said.said.remark)
    yield (
        plain(f"{tr('Which files?')}  ")
        + plain("".join(f"{f}  " for f in said.files), "bold")
        + plain(said.about_files)
    )
    yield plain(f"{result.verdict}: {result.summary}\n")
    yield from _figures(said.figures)
    yield plain(f"\n{tr('What to do next')}", "bold")
    for number, (text, command) in enumerate(said.steps, 1):
        yield plain(f"{number}. {text}" + (f"\n     {command}" if command else ""))
    if said.alternatives:
        yield from (Text(), *_figures(said.alternatives))


def _figures(shown: figures.Table) -> Iterator[Text | Table]:
    def text(cell: figures.Cell) -> Text:
        return plain(f"{cell.value} {cell.remark}".strip(), "red" if cell.misses else "")

    yield table([tr("model"), *shown.columns], ([terms.model(model), *map(text, cells)] for model, cells in shown.rows))
    yield from (plain(line, "dim") for line in shown.legend)


def _details(result: schema.Result, folder: Path) -> Iterator[Text | Table]:
    if ledger.has_own_scores(result):
        yield plain(f"\n{tr('Plan:')}", "bold")
        for change in ledger.changes(result):
            yield plain(f"- {terms.remedy(change.remedy)}: {_nodes(change.nodes)}".removesuffix(": "))
    if worst := ledger.repeats(result.culprits)[:SHOWN_CULPRITS]:
        yield plain(f"\n{tr('Layers that cause the error')}", "bold")
        for repeat in worst:
            yield plain(f"- {_repeat(repeat)}")
            if result.verdict == "out_of_reach" and not repeat.culprits[0].in_plan:
                yield plain(f"  {repeat.culprits[0].remedy}", "dim")
    yield Text()
    yield from (plain(f"{tr('Note:')} {note}", "dim") for note in result.notes)
    if result.lang != "en":
        yield plain(tr("This text was translated by a machine. --lang en gives the original."), "dim")
    yield plain(f"{tr('Read the report:')} python -m webbrowser {shlex.quote((folder / REPORT).absolute().as_uri())}")


def _nodes(nodes: Sequence[str]) -> str:
    return ", ".join(nodes) if len(nodes) <= SHOWN_CULPRITS else tr("{count} layers", count=len(nodes))


def _repeat(repeat: ledger.Repeat) -> str:
    count, cause = len(repeat.culprits), terms.cause(repeat.culprits[0].cause)
    name = repeat.name if count == 1 else f"{repeat.name} ({tr('in {count} blocks', count=count)})"
    return f"{name}: {percent(repeat.share)}, {cause}"
