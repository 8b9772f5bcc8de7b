"""The commands that run on this machine."""

import atexit
import gc
import io
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from qbisect.backends.emit import emit as emit_for_target
from qbisect.cli.cluster import add_cluster_commands
from qbisect.cli.guard import Guarded, fail
from qbisect.cli.options import Verbose, with_job_options
from qbisect.demo import pictures
from qbisect.errors import InputError
from qbisect.job import log, output_folder
from qbisect.job.options import Job, make_job
from qbisect.job.stored import job_after
from qbisect.pipeline import run_job
from qbisect.remedies.user_overrides import UserOverrides
from qbisect.report import comparison, terminal

DEMO_SAMPLES, DEMO_SEED = 48, 2  # the demo model was neither trained nor calibrated on this seed

app = typer.Typer(
    help="Find the layers that cost an ONNX model its int8 accuracy, and get a model that you can ship.",
    cls=Guarded,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_job_options
def run(config: Path | None, verbose: Verbose = False, **options: Any) -> None:
    """Find why a model loses accuracy in int8. Write a fixed model or config, and a report.

    Exit status: 0 if you can ship the model, 1 if not or not yet, 2 for bad input or a crash.
    """
    _run(make_job(options, config), verbose)


@app.command()
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Output folder.")] = Path(
        "qbisect-demo"
    ),
    workers: Annotated[int, typer.Option(metavar="N", help="Number of workers.")] = 2,
    lang: Annotated[str, typer.Option(metavar="TEXT", help="Language of the report: en or zh.")] = "en",
    verbose: Verbose = False,
) -> None:
    """Run on a small bundled detector, whose int8 model detects nothing."""
    models, samples = Path(pictures.__file__).parent, output / "samples.npy"
    np.save(content := io.BytesIO(), pictures.draw(DEMO_SAMPLES, DEMO_SEED))
    with output_folder.claimed(output):
        output_folder.write_files(output, {samples.name: content.getvalue()})
    paths = {"float_model": models / "float.onnx", "quantized_model": models / "int8.onnx", "samples": samples}
    _run(make_job({**paths, "metric": "detections", "output": output, "workers": workers, "lang": lang}), verbose)


@app.command()
def emit(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a finished run.")],
    target: Annotated[str, typer.Option(metavar="NAME", help="One of the targets of `run`.")],
) -> None:
    """Write a finished run's plan as another toolchain's config."""
    path, notes = emit_for_target(folder, target.lower())
    for line in (f"Wrote {path}", *notes):
        terminal.say(line)


@app.command("try")
def try_plan(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a finished run.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Another output folder.")],
    int16: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A node or tensor for int16; repeat.")] = None,
    floats: Annotated[list[str] | None, typer.Option("--float", metavar="NAME", help="One for float; repeat.")] = None,
    goal: Annotated[str | None, typer.Option(metavar="VALUE", help="The score to reach. Default: the run's.")] = None,
    verbose: Verbose = False,
) -> None:
    """Measure your own plan on a finished run's models and samples, and write the same files as a run."""
    if not (int16 or floats):
        raise InputError("There is nothing to try. Give --int16 NAME or --float NAME, once for each node.")
    _run(job_after(folder, output, goal), verbose, UserOverrides(int16 or (), floats or ()))


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a finished run.")],
    second: Annotated[Path, typer.Argument(metavar="DIR2", help="That of another.")],
) -> None:
    """Show two runs side by side: scores, cost, and the culprits and overrides that came and went."""
    comparison.compare((first, second), output_folder.read_result(first), output_folder.read_result(second))


add_cluster_commands(app)


def _run(job: Job, verbose: bool = False, user_overrides: UserOverrides | None = None) -> None:
    shown_log = log.written_by(partial(terminal.say, error=True)) if verbose else nullcontext()
    with shown_log, terminal.showing_progress() as progress:
        result = run_job(job, progress, user_overrides)
    raise typer.Exit(terminal.conclude(result, job.output))


def main() -> None:
    # As for Ctrl-C, workers and folders are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(gc.freeze)  # collecting the models would only delay the exit
    try:
        app()
    except Exception as error:
        fail(error)
