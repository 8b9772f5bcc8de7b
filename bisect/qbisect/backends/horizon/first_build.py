"""Building a config that has no current build. That goes into the output folder, so no file of the user's changes."""

import shutil
from pathlib import Path

from qbisect.backends.horizon.build import Build, build_sources, cause_of_failure
from qbisect.backends.horizon.config import MODEL, changed
from qbisect.errors import InputError
from qbisect.evaluate.executor import CachedExecutor
from qbisect.job.options import Job
from qbisect_workers.horizon.tasks import Compile, has_built
from qbisect_workers.horizon.toolchain import BUILD_CONFIG, BUILD_LOG, BUILD_OUTPUT, RESOURCE
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.blobs import Catalog, digest

STAMP = "built_from"  # the digest of all that the build read; it is written last


def build_first(job: Job, build: Build, executor: CachedExecutor | None, catalog: Catalog) -> None:
    """Build the config as it is, unless an earlier run did so from the same settings and files."""
    config, stamp = build.config, build.folder / STAMP
    assert config and build.is_ours
    if config.compiler != "hb_mapper":
        raise _not_built(build, f"qbisect does not run {config.compiler}. Build the config with that first")
    can_build = executor and executor.pool.offers(RESOURCE)
    if not (can_build or stamp.is_file()):
        raise _no_toolchain(job, build)
    files, settings = build_sources(config)
    text = changed(config.text, {**settings, (MODEL, "working_dir"): BUILD_OUTPUT, (MODEL, "debug_mode"): None})
    blobs = {place: catalog.add_lazily(file.read_bytes) for place, file in files.items()}
    task = Compile(tuple(sorted((blobs | {BUILD_CONFIG: catalog.add(text.encode())}).items())), every_stage=True)
    key = digest(repr(task.files).encode())
    if stamp.is_file() and stamp.read_text() == key and all(build.stage(name).is_file() for name in Build.STAGES):
        return
    if not (executor and can_build):
        raise _no_toolchain(job, build)
    _keep(build, *executor.perform([task], Compile.EFFORT, keep=has_built))
    stamp.write_text(key)


def _keep(build: Build, results: Arrays) -> None:
    assert build.config
    shutil.rmtree(build.folder, ignore_errors=True)
    build.folder.mkdir(parents=True)
    for name, content in results.items():
        content.tofile(build.log if name == BUILD_LOG else build.folder / Path(name).name)
    if not has_built(results):
        raise InputError(
            f"{build.config.path}: hb_mapper cannot build it: {cause_of_failure(build.log_text)}\n"
            f"Correct that, and run the same command. The whole log is {build.log}."
        )


def _no_toolchain(job: Job, build: Build) -> InputError:
    if job.address:
        return _not_built(build, "No node of the cluster offers the resource hb_mapper. Add one, or build it first")
    return _not_built(build, "qbisect finds no hb_mapper to build it with. Give --toolchain or --toolchain-command")


def _not_built(build: Build, remedy: str) -> InputError:
    assert build.config
    folder, stages = build.config.output_folder, (build.stage(name).name for name in ("optimized_float", "calibrated"))
    if build.stale:
        return InputError(f"{build.config.path}: the build in {folder} is out of date: {build.stale}. {remedy}.")
    return InputError(
        f"{build.config.path}: it was not built yet: the search needs {' and '.join(stages)} in {folder}. {remedy}."
    )
