"""The commands that send jobs to a cluster and look after them."""

import shlex
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from qbisect.cli.options import with_job_options
from qbisect.cluster.client import Client
from qbisect.cluster.parcel import make_parcel
from qbisect.cluster.submission import LABEL, news_of, receive, send, state_of
from qbisect.job.options import Job, make_job
from qbisect.report import terminal
from qbisect.wording import speaking, tr

DEFAULT_OUTPUT = Job.model_fields["output"].default
JobId = Annotated[str, typer.Argument(metavar="ID", help="What `submit` printed.")]
Address = Annotated[str, typer.Option(metavar="URL", help="The cluster's dashboard, such as http://HOST:8265.")]


def add_cluster_commands(app: typer.Typer) -> None:
    for command in (submit, jobs, status, logs, stop, fetch):
        app.command(rich_help_panel="On a cluster")(command)


@with_job_options
def submit(config: Path | None, **options: Any) -> None:
    """Send a job to a cluster, and print its id.

    Takes the options of `run`. Here --address is the URL of the cluster's dashboard, such as http://HOST:8265.
    """
    job = make_job(options, config)
    with speaking(job.lang):
        client, parcel = Client(job.address), make_parcel(job)
        for path in parcel.remote:
            note = tr("Note: {path} is not on this machine, so it is taken as a path on the cluster.", path=path)
            terminal.say(note, error=True)
        job_id = send(client, parcel)
    print(job_id, flush=True)
    command = ["qbisect", "fetch", job_id, "--address", client.address, "-o", str(job.output), "--wait"]
    terminal.say(f"Next: {shlex.join(command)}", error=True)


def jobs(address: Address) -> None:
    """List the cluster's qbisect jobs, oldest first."""
    ours = [job for job in Client(address).jobs() if job["submission_id"] and LABEL in (job["metadata"] or {})]
    for job in sorted(ours, key=lambda job: job["start_time"]):
        start = datetime.fromtimestamp(job["start_time"] / 1000)
        terminal.say(f"{job['submission_id']}  {state_of(job):8}  {start:%Y-%m-%d %H:%M}  {job['metadata'][LABEL]}")


def status(job_id: JobId, address: Address) -> None:
    """Show a job's state, and its progress or its verdict."""
    client = Client(address)
    job = client.job(job_id)
    terminal.say(f"{state_of(job)}\n{news_of(job, client.log(job))}".strip())


def logs(
    job_id: JobId,
    address: Address,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print a job's log."""
    client, shown = Client(address), 0
    for job in client.watch(job_id) if follow else [client.job(job_id)]:
        lines = client.log(job).split("\n")[:-1]  # the last is still being written
        if lines[shown:]:
            terminal.say("\n".join(lines[shown:]))
            shown = len(lines)


def stop(job_id: JobId, address: Address) -> None:
    """Stop a job. Submitting it again resumes it."""
    client = Client(address)
    client.stop(client.job(job_id))
    *_, job = client.watch(job_id)
    terminal.say(state_of(job))


def fetch(
    job_id: JobId,
    address: Address,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Output folder.")] = DEFAULT_OUTPUT,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the job ends.")] = False,
) -> None:
    """Download a job's output folder.

    Exit status: 0 if you can ship the model, 1 if not or not yet, 2 if there is no result.
    """
    client = Client(address)
    *_, job = client.watch(job_id) if wait else [client.job(job_id)]
    raise typer.Exit(terminal.conclude(receive(client, job, output), output))
