"""Building a config that was never built. It goes into the output folder, so no file of the user's changes."""

import shutil
from pathlib import Path

from qbisect.backends.horizon.build import Build, build_sources
from qbisect.backends.horizon.config import MODEL, changed
from qbisect.errors import InputError
from qbisect.evaluate.workers import workers_for
from qbisect.job import output_folder
from qbisect.job.options import Job
from qbisect_workers.horizon.tasks import Compile
from qbisect_workers.horizon.toolchain import BUILD_CONFIG, BUILD_LOG, BUILD_OUTPUT, RESOURCE, Toolchain, find_hb_mapper
from qbisect_workers.runtimes.sessions import Arrays, ModelError
from qbisect_workers.tasks.blobs import Catalog, digest

STAMP = "built_from"  # the digest of all that the build read; it is written last


def build_first(job: Job, build: Build) -> None:
    """Build the config as it is, unless an earlier run did so from the same settings and files."""
    config, catalog, stamp = build.config, Catalog(), build.folder / STAMP
    assert config and build.is_ours
    if config.compiler != "hb_mapper":
        raise _not_built(build, f"qbisect does not run {config.compiler}. Build the config with that first")
    if not (job.address or stamp.is_file() or find_hb_mapper(job.toolchain_place)):
        raise _no_toolchain(job, build)
    files, settings = build_sources(config)
    text = changed(config.text, {**settings, (MODEL, "working_dir"): BUILD_OUTPUT, (MODEL, "debug_mode"): None})
    try:
        blobs = {place: catalog.add_lazily(file.read_bytes) for place, file in files.items()}
        task = Compile(tuple(sorted((blobs | {BUILD_CONFIG: catalog.add(text.encode())}).items())), every_stage=True)
        key = digest(repr(task.files).encode())
        if stamp.is_file() and stamp.read_text() == key and all(build.stage(name).is_file() for name in Build.STAGES):
            return
        with output_folder.claimed(job.output):
            _keep(build, _compiled(job, build, catalog, task))
            stamp.write_text(key)
    except (ModelError, OSError) as error:
        raise InputError(f"{config.path}: its first build stopped. {error}.") from None


def _compiled(job: Job, build: Build, catalog: Catalog, task: Compile) -> Arrays:
    with workers_for(job.model_copy(update={"workers": 1}), catalog, [Toolchain(job.toolchain_place)]) as pool:
        if not pool.offers(RESOURCE):
            raise _no_toolchain(job, build)
        return next(pool.run([task])).result


def _keep(build: Build, results: Arrays) -> None:
    assert build.config
    shutil.rmtree(build.folder, ignore_errors=True)
    build.folder.mkdir()
    for name, content in results.items():
        content.tofile(build.log if name == BUILD_LOG else build.folder / Path(name).name)
    if results.keys() == {BUILD_LOG}:
        raise InputError(
            f"{build.config.path}: hb_mapper cannot build it: {_cause(build.log.read_text(errors='replace'))}\n"
            f"Correct that, and run the same command. The whole log is {build.log}."
        )


def _no_toolchain(job: Job, build: Build) -> InputError:
    if job.address:
        return _not_built(build, "No node of the cluster offers the resource hb_mapper. Add one, or build it first")
    return _not_built(build, "qbisect finds no hb_mapper to build it with. Give --toolchain or --toolchain-command")


def _not_built(build: Build, remedy: str) -> InputError:
    assert build.config
    return InputError(
        f"{build.config.path}: it was not built yet: the search needs {build.stage('optimized_float').name} and "
        f"{build.stage('calibrated').name} in {build.config.output_folder}. {remedy}."
    )


def _cause(log: str) -> str:
    """hb_mapper's first errors say which step failed, and its later ones why."""
    errors = [
        line.partition("ERROR")[2].removeprefix("\x1b[0m").strip() for line in log.splitlines() if "ERROR" in line
    ]
    return " ".join(dict.fromkeys(errors))[:600] or log.strip().rpartition("\n")[2][-300:]
