"""A run loses no file of the user's, and opens what an earlier release stored."""

import json
import shutil

import pytest
import typer

import qbisect
from jobs import run_inline
from models import chain, make_twins
from places import FIXTURES
from qbisect import InputError
from qbisect.backends.emit import emit
from qbisect.cli.commands import app
from qbisect.job import output_folder


@pytest.fixture
def quants(tmp_path):
    quants = make_twins(tmp_path, chain(2))
    quants.rescale("layer_0_out", 30)
    return quants


@pytest.fixture
def released(tmp_path):
    """A job file and its output folder, as commit 8e63047 wrote it."""
    return shutil.copytree(FIXTURES / "format_1/run", tmp_path / "released")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def keys(value, path=""):
    if isinstance(value, list):
        return {key for each in value for key in keys(each, path)}
    if isinstance(value, dict) and path != ".work.nodes":
        return {key for name, each in value.items() for key in (f"{path}.{name}", *keys(each, f"{path}.{name}"))}
    return set()


@pytest.mark.parametrize("name", ["report.html", "result.json", "mixed.onnx", "ort_overrides.json"])
def test_a_file_that_is_not_ours_is_named_and_kept(quants, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name}: qbisect did not write"):
        run_inline(**quants.options())
    assert contents(tmp_path / "out") == {name: b"{}"}


def test_a_file_that_the_user_edited_is_neither_replaced_nor_removed(quants, tmp_path):
    run_inline(**quants.options())
    (tmp_path / "out/ort_overrides.json").write_text("edited")
    for again in (lambda: run_inline(**quants.options()), lambda: emit(tmp_path / "out", "ort")):
        with pytest.raises(InputError, match="changed since"):
            again()
    run_inline(**quants.options(target="aimet"))
    assert (tmp_path / "out/ort_overrides.json").read_text() == "edited"


def test_a_file_of_an_earlier_run_goes_unless_it_is_an_input(quants, tmp_path):
    out = tmp_path / "out"
    run_inline(**quants.options(quantized_model=None))
    run_inline(**quants.options(quantized_model=out / "int8.onnx", target="aimet"))
    assert contents(out).keys() == {"int8.onnx", "mixed.onnx", "encodings.json", "report.html", "result.json"}
    with pytest.raises(InputError, match="its own input"):
        run_inline(**quants.options(quantized_model=out / "mixed.onnx"))


def test_a_run_that_died_before_its_result_leaves_files_that_are_ours(quants, tmp_path):
    run_inline(**quants.options())
    (tmp_path / "out/result.json").unlink()
    assert run_inline(**quants.options(goal=20))["verdict"] == "fixed"


def test_a_released_folder_emits_and_takes_a_run_of_its_job_file(released):
    before = json.loads((released / "out/result.json").read_text())
    emit(released / "out", "aimet")
    emitted = json.loads((released / "out/result.json").read_text())
    assert emitted == before | {"files": [*before["files"], "encodings.json"], "digests": emitted["digests"]}
    after = run_inline(released / "job.yaml")
    assert keys(before) <= keys(after)
    assert [{key: o[key] for key in before["overrides"][0]} for o in after["overrides"]] == before["overrides"]
    assert not (released / "out/encodings.json").exists()


@pytest.mark.parametrize("name", ["ort_overrides.json", "result.json"])
def test_an_edit_is_seen_after_the_state_folder_was_deleted(quants, tmp_path, name):
    out = tmp_path / "out"
    run_inline(**quants.options())
    shutil.rmtree(out / ".qbisect")
    run_inline(**quants.options())
    assert not list(out.glob("earlier-*"))
    shutil.rmtree(out / ".qbisect")
    (out / name).write_text(edited := (out / name).read_text() + "\n")
    with pytest.raises(InputError, match="changed since"):
        run_inline(**quants.options())
    assert (out / name).read_text() == edited


def test_a_folder_without_any_record_keeps_its_files_aside(released):
    out = released / "out"
    (out / "ort_overrides.json").write_text("edited")
    (out / "report.html").write_text("edited too")
    run_inline(released / "job.yaml", target="aimet")
    assert (out / "earlier-1/ort_overrides.json").read_text() == "edited"
    assert (out / "earlier-1/report.html").read_text() == "edited too"


def test_files_in_subfolders_come_and_go_and_one_that_was_built_again_is_kept(released, tmp_path):
    result, out = output_folder.read_result(released / "out"), tmp_path / "new"
    with output_folder.claimed(out):
        output_folder.write_run(out, result, {"a/model.bin": b"1", "b/model.bin": b"2"})
        assert [(out / name).read_bytes() for name in ("a/model.bin", "b/model.bin")] == [b"1", b"2"]
        (out / "a/model.bin").write_bytes(b"built by hand")
        output_folder.write_run(out, result, {"a/model.bin": b"3"})
    assert (out / "earlier-1/a/model.bin").read_bytes() == b"built by hand"
    assert (out / "a/model.bin").read_bytes() == b"3" and not (out / "b").exists()


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "C:/x", "a\\..\\x", ".qbisect/lock", "a/", ""])
def test_a_listed_name_cannot_lead_out_of_the_folder(name):
    assert not output_folder.is_own_name(name)


def test_refused_input_leaves_no_new_folder(quants, tmp_path):
    with pytest.raises(InputError, match="does not exist") as raised:
        qbisect.run(**quants.options(samples=tmp_path / "typo", output=tmp_path / "new/out", workers=1))
    assert not (tmp_path / "new").exists() and not hasattr(raised.value, "__notes__")


def test_every_released_flag_is_still_there():
    commands = typer.main.get_command(app).commands
    for name, flags in json.loads((FIXTURES / "format_1/flags.json").read_text()).items():
        assert set(flags) <= {flag for parameter in commands[name].params for flag in parameter.opts}
