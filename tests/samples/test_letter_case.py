import numpy as np

from qbisect.job.options import make_job
from qbisect.samples import InputSpec, SampleOptions, find_samples

MODELS = {"float_model": "Float.ONNX", "quantized_model": "Int8.ONNX"}
WORDS = {
    "raw_dtype": "Float32",
    "layout": "NHWC",
    "resize": "LetterBox",
    "size": "640X480",
    "color": "BGR",
    "metric": "Top1",
    "output_layout": "YOLOv8-Raw",
    "remedies": "INT16,Range",
    "target": "QAIRT",
}


def test_option_values_may_have_any_letter_case(tmp_path):
    wanted = make_job(MODELS | {name: word.lower() for name, word in WORDS.items()})
    assert make_job(MODELS | WORDS) == wanted
    lines = WORDS | {"remedies": "[INT16, Range]"}
    (tmp_path / "JOB.YML").write_text("".join(f"{name}: {word}\n" for name, word in lines.items()))
    assert make_job(MODELS, tmp_path / "JOB.YML") == wanted


def test_the_users_own_names_keep_their_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Mine.PY").touch()
    job = make_job(MODELS | {"metric": "Mine.PY:nearBy"})
    assert (job.metric, job.float_model.name) == ("Mine.PY:nearBy", "Float.ONNX")


def test_a_qnn_list_in_capitals_with_its_output_lines(tmp_path):
    np.float32([1, 2]).tofile(tmp_path / "A.RAW")
    with (tmp_path / "B.NPY").open("wb") as file:
        np.save(file, np.float32([3, 4]))
    (tmp_path / "INPUT_LIST.TXT").write_bytes(b"#Conv_1 Conv_2\r\n %boxes scores\r\nx:=A.RAW\r\n# more\r\nB.NPY\r\n")
    found = find_samples(tmp_path / "INPUT_LIST.TXT", [InputSpec("x", np.dtype("f"), (1, 2))], SampleOptions())
    assert [sample.read()["x"].tolist() for sample in found.samples] == [[[1, 2]], [[3, 4]]]
