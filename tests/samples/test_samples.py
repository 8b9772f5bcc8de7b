import struct
import tracemalloc
import zlib

import numpy as np
import onnx
import pydantic
import pytest
from onnx import numpy_helper
from PIL import Image

from jobs import run_inline
from models import Net, make_twins
from qbisect.errors import InputError
from qbisect.job import limits
from qbisect.samples import InputSpec, SampleOptions, find_samples


def spec(name, dtype, *shape):
    return InputSpec(name, np.dtype(dtype), shape)


IMAGE = spec("net/image:0", "float32", None, 3, 6, 8)
IDS = spec("ids", "int64", 1, 5)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 8), dtype=np.uint8)
DATA = {IMAGE.name: PIXELS.astype(np.float32) / 255, IDS.name: np.arange(60).reshape(12, 5)}
X = DATA[IMAGE.name]


def read(path, inputs=(IMAGE,), **options):
    return [sample.read() for sample in find_samples(path, inputs, SampleOptions(**options)).samples]


def first(path, input=IMAGE, **options):
    return read(path, [input], **options)[0][input.name]


def refusal(path, inputs=(IMAGE,), **options):
    with pytest.raises(InputError) as caught:
        read(path, inputs, **options)
    return str(caught.value)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".pb":
        onnx.save_tensor(onnx.numpy_helper.from_array(array), path)
    elif path.suffix == ".png":
        Image.fromarray(array).save(path)
    else:
        array.tofile(path)
    return path


def assert_is_data(feeds, inputs):
    assert len(feeds) == 12
    for i, feed in enumerate(feeds):
        assert list(feed) == [input.name for input in inputs]
        for name, array in feed.items():
            np.testing.assert_array_equal(array, DATA[name][i : i + 1], strict=True)
            assert array.flags.c_contiguous


def npz_folder(root, data):
    for i in range(12):
        np.savez(root / f"{i}.npz", **{name: data[name][i] for name in reversed(data)})
    return root


def stacked_npz(root, data):
    np.savez(root / "all.npz", **data)
    return root / "all.npz"


def compressed_npz_with_batch_axis(root, data):
    np.savez_compressed(root / "all.npz", **{name: array[:, None] for name, array in data.items()})
    return root / "all.npz"


def nested_input_folders(root, data):
    for name, array in data.items():
        for i in range(12):
            save(root / name / f"{i}.npy", array[i : i + 1])
    return root


def renamed_input_folders(root, data):
    for name, array in data.items():
        for i in range(12):
            save(root / name.replace("/", "_").replace(":", "_") / f"{i}.bin", array[i])
    return root


def onnx_data_sets(root, data):
    for i in range(12):
        save(root / f"test_data_set_{i}/output_0.pb", np.zeros(1))
        for k, array in enumerate(data.values()):
            save(root / f"test_data_set_{i}/input_{k}.pb", array[i : i + 1])
    return root


def rknn_list(root, data):
    lines = []
    for i in range(12):
        files = [save(root / "校准 数据" / f"{k} {i}.npy", array[i]) for k, array in enumerate(data.values())]
        lines.append(" ".join(f".\\校准 数据\\{file.name}" for file in files))
    (root / "dataset.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    return root / "dataset.txt"


def qnn_list(root, data):
    lines = ["#output", "%logits"]
    for i in range(12):
        files = {name: save(root / f"my {k}_{i}.raw", data[name][i]) for k, name in enumerate(reversed(data))}
        lines.append(" ".join(f"{name}:={file}" for name, file in files.items()))
    (root / "input_list.txt").write_text("\n".join(lines), encoding="utf-8")
    return root / "input_list.txt"


@pytest.mark.parametrize("inputs", [[IMAGE], [IMAGE, IDS]], ids=["one input", "two inputs"])
@pytest.mark.parametrize(
    "write",
    [
        npz_folder,
        stacked_npz,
        compressed_npz_with_batch_axis,
        nested_input_folders,
        renamed_input_folders,
        onnx_data_sets,
        rknn_list,
        qnn_list,
    ],
)
def test_every_layout_gives_the_same_samples(tmp_path, write, inputs):
    path = write(tmp_path, {input.name: DATA[input.name] for input in inputs})
    assert_is_data(read(path, inputs), inputs)
    needed = {file for file in tmp_path.rglob("*") if file.is_file() and file.name != "output_0.pb"}
    assert set(find_samples(path, inputs, SampleOptions()).files) == needed


NHWC = PIXELS.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("suffix", "arrays", "options"),
    [
        (".npy", X, {}),
        (".npy", X[:, None].astype(">f8"), {}),
        (".npy", X.transpose(0, 2, 3, 1), {"layout": "nhwc"}),
        (".rgbchw", X, {}),
        (".raw", NHWC, {"raw_dtype": "uint8", "layout": "nhwc", "scale": "1/255"}),
        (".png", NHWC, {"color": "rgb", "scale": "1/255"}),
        (".png", NHWC[..., ::-1], {"color": "bgr", "scale": "1/255"}),
    ],
)
def test_every_format_gives_the_same_samples_and_skips_strays(tmp_path, suffix, arrays, options):
    strays = [
        ".DS_Store",
        f"._s0{suffix}",
        "Thumbs.db",
        "README",
        f"s0{suffix}:Zone.Identifier",
        "labels.npy",
        "classes.txt",
    ]
    for name in strays:
        (tmp_path / name).write_text("stray")
    for i, array in enumerate(arrays):
        save(tmp_path / f"s{i}{suffix}", array)
    assert_is_data(read(tmp_path, **options), [IMAGE])
    note = find_samples(tmp_path, [IMAGE], SampleOptions(**options)).notes[0]
    assert all(name in note for name in strays)


@pytest.mark.parametrize("stack", [X, X[:, None], np.asfortranarray(X)])
def test_a_stack_is_cut_along_its_first_axis(tmp_path, stack):
    path = save(tmp_path / "stack.npy", stack)
    assert_is_data(read(path), [IMAGE])
    assert find_samples(path, [IMAGE], SampleOptions()).samples[3].name == "stack.npy[3]"


@pytest.mark.parametrize("shape", [(4, 1, 5), (1, 4, 5), (2, 3, 5)])
def test_a_sample_in_a_folder_may_have_any_size_on_a_dynamic_first_axis(tmp_path, shape):
    save(tmp_path / "0.npy", np.ones(shape, np.float32))
    assert first(tmp_path, spec("x", "float32", None, None, 5)).shape == shape


def test_a_stack_fills_a_fixed_batch(tmp_path):
    feeds = read(save(tmp_path / "stack.npy", X), [spec("x", "float32", 4, 3, 6, 8)])
    np.testing.assert_array_equal([feed["x"] for feed in feeds], X.reshape(3, 4, 3, 6, 8))


@pytest.mark.parametrize("name", ["one.npy", "one.bin", "one.pb"])
def test_a_single_file_is_one_sample(tmp_path, name):
    (feed,) = read(save(tmp_path / name, X[0]))
    np.testing.assert_array_equal(feed[IMAGE.name], X[:1])


def test_a_scalar_input_stays_a_scalar(tmp_path):
    np.savez(tmp_path / "all.npz", any_key=[3, 4])
    feeds = read(tmp_path / "all.npz", [spec("k", "int32")])
    assert [(feed["k"].shape, feed["k"].item()) for feed in feeds] == [((), 3), ((), 4)]


def test_named_tensors_outrank_their_file_numbers(tmp_path):
    for k, name in enumerate("ba"):
        onnx.save_tensor(onnx.numpy_helper.from_array(np.array([k]), name), tmp_path / f"input_{k}.pb")
    assert read(tmp_path, [spec("a", "int64", 1), spec("b", "int64", 1)]) == [{"a": 1, "b": 0}]


@pytest.mark.parametrize("suffix", [".npy", ".bin"])
def test_samples_may_differ_in_size_for_a_dynamic_model(tmp_path, suffix):
    for length in (3, 7):
        save(tmp_path / f"{length}{suffix}", np.arange(length, dtype=np.int32))
    feeds = read(tmp_path, [spec("ids", "int64", None, None)], raw_dtype="int32")
    assert [(feed["ids"].shape, feed["ids"].dtype) for feed in feeds] == [((1, 3), np.int64), ((1, 7), np.int64)]


@pytest.mark.parametrize("name", ["stack.npy", "stack.npz"])
def test_reading_a_stack_does_not_hold_it_in_memory(tmp_path, name):
    stack = np.zeros((64, 2**16), np.float32)
    (np.save if name.endswith("npy") else np.savez_compressed)(tmp_path / name, stack)
    tracemalloc.start()
    for sample in find_samples(tmp_path / name, [spec("x", "float32", 1, 2**16)], SampleOptions()).samples:
        sample.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stack.nbytes / 4


@pytest.mark.parametrize(
    ("name", "array", "options", "words"),
    [
        ("a.npy", X[0].transpose(1, 2, 0), {}, "--layout nhwc"),
        ("a.npy", X[0], {"layout": "nhwc"}, "--layout nchw"),
        ("a.npy", X[0, :, :5], {}, "shape [3, 5, 8] does not fit"),
        ("a.npy", X[:, None], {}, "by its own path"),
        ("a.npy", PIXELS[0], {}, "--scale"),
        ("a.npy", PIXELS[0], {"scale": "1,2"}, "2 numbers for 3"),
        ("a.npy", X[0] * np.nan, {}, "NaN"),
        ("a.npy", np.full((3, 6, 8), np.inf), {}, "Inf"),
        ("a.npy", np.full((3, 6, 8), 1e300), {}, "would change"),
        ("a.npy", np.array([{}]), {}, "pickled"),
        ("a.npy", np.array(["text"]), {}, "not real numbers"),
        ("a.bin", PIXELS[0], {}, "--raw-dtype uint8"),
        ("a.bin", X[0].ravel()[1:], {}, "has 572 bytes"),
        ("a.png", NHWC[0], {}, "--color"),
        ("a.png", NHWC[0], {"color": "rgb"}, "--scale"),
        ("a.png", NHWC[0, :4], {"color": "rgb", "scale": 1}, "--resize"),
        ("a.png", NHWC[0], {"color": "rgb", "scale": 1, "size": "4x4"}, "--size"),
        ("a.png", np.zeros((6, 8), np.uint16), {"color": "rgb", "scale": 1}, "8 bits"),
    ],
)
def test_a_bad_or_ambiguous_file_is_named_with_its_cause(tmp_path, name, array, options, words):
    path = save(tmp_path / name, array)
    message = refusal(tmp_path, **options)
    assert message.startswith(str(path))
    assert words in message


@pytest.mark.parametrize(
    ("values", "dtype"), [([0.5], "int64"), ([2**40], "int32"), ([-1], "uint64"), ([2], "bool"), ([2**24 + 1], "f4")]
)
def test_a_cast_that_changes_integers_is_refused(tmp_path, values, dtype):
    assert "would change" in refusal(save(tmp_path / "a.npy", np.array(values)), [spec("x", dtype, 1)])


def test_raw_files_for_a_dynamic_model_need_their_size(tmp_path):
    path, dynamic = save(tmp_path / "a.bin", X[0]), spec("x", "float32", 1, 3, None, None)
    assert "--size" in refusal(path, [dynamic])
    np.testing.assert_array_equal(first(path, dynamic, size="8x6"), X[:1])
    assert "--raw-dtype" in refusal(path, [spec("x", "float32", 1, None)])


@pytest.mark.parametrize("kept", [0, 9, 70, 150])
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pb", "a.png"])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    path = tmp_path / name
    np.savez(path, X[0]) if name == "a.npz" else save(path, NHWC[0] if name == "a.png" else X[0])
    path.write_bytes(path.read_bytes()[:kept])
    assert refusal(path, color="rgb", scale=1).startswith(f"{path}: is truncated")


def test_paths_without_usable_samples_are_refused(tmp_path):
    assert "does not exist" in refusal(tmp_path / "missing")
    assert "no samples" in refusal(tmp_path)
    (tmp_path / "a.npy").symlink_to("gone")
    assert "a.npy: cannot be read" in refusal(tmp_path)
    save(tmp_path / "b.png", NHWC[0])
    assert "mixes kinds" in refusal(tmp_path)


def test_every_input_needs_its_samples(tmp_path):
    inputs = [IMAGE, IDS]
    assert "1 file(s)" in refusal(save(tmp_path / "a/all.npy", X), inputs)
    assert "its own name" in refusal(stacked_npz(tmp_path / "a", {"x": X, "ids": X}), inputs)
    assert "3 for 'ids'" in refusal(stacked_npz(tmp_path / "a", DATA | {"ids": DATA["ids"][:3]}), inputs)
    assert "no folder for the input ids" in refusal(nested_input_folders(tmp_path / "b", {IMAGE.name: X}), inputs)
    save(tmp_path / "b/ids/0.npy", DATA["ids"][0])
    assert "numbers of samples differ" in refusal(tmp_path / "b", inputs)


@pytest.mark.parametrize(
    ("content", "words"),
    [("数据.npy".encode("gbk"), "UTF-8"), (b"\ngone.npy", "line 2: there is no file"), (b"# header\n", "no samples")],
)
def test_a_bad_list_is_refused(tmp_path, content, words):
    (tmp_path / "dataset.txt").write_bytes(content)
    assert words in refusal(tmp_path / "dataset.txt")


@pytest.mark.parametrize("limit", ["SAMPLE_BYTES", "SAMPLE_COUNT"])
@pytest.mark.parametrize("write", [npz_folder, stacked_npz, renamed_input_folders, onnx_data_sets, rknn_list])
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, write, limit):
    monkeypatch.setattr(limits, limit, 11)
    assert "past the limit" in refusal(write(tmp_path, {IMAGE.name: X}))


def test_letterbox_pads_and_stretch_does_not(tmp_path):
    path = save(tmp_path / "a.png", np.full((4, 16), 200, np.uint8))
    gray = spec("x", "uint8", 1, None, None, 1)
    assert first(path, gray).shape == (1, 4, 16, 1)
    assert first(path, gray, size="8x6", resize="letterbox")[0, :, 0, 0].tolist() == [114, 114, 200, 200, 114, 114]
    assert first(path, gray, size="8x6", resize="stretch")[0, :, 0, 0].tolist() == [200] * 6


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_mean_and_scale_follow_the_models_channel_order(tmp_path, mode):
    Image.new("RGB", (8, 6), (255, 102, 0)).convert(mode).save(tmp_path / "a.png")
    array = first(tmp_path, color="bgr", mean="1,2,5", scale=[1, "1/2", 2])
    assert array[0, :, 0, 0].tolist() == [-1, 50, 500]


@pytest.mark.parametrize("name", ["a.webp", "a.TIFF", "a.ppm", "a.bmp", "no suffix"])
def test_an_image_is_whatever_pillow_reads(tmp_path, name):
    Image.fromarray(NHWC[0]).save(tmp_path / name, None if "." in name else "PNG", lossless=True)
    np.testing.assert_allclose(first(tmp_path, color="rgb", scale="1/255"), X[:1], rtol=1e-6)


def test_colour_of_16_bits_is_not_cut_to_its_high_byte(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    parts = b"IHDR" + struct.pack(">IIBBBBB", 8, 6, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(6 * 49)), b"IEND"
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    (tmp_path / "a.ppm").write_bytes(b"P6 8 6 4095 " + bytes(6 * 48))
    for name in ("a.png", "a.ppm"):
        assert "more than 8 bits" in refusal(tmp_path / name, color="rgb", scale=1)


def test_a_raw_image_in_the_other_axis_order_is_noticed(tmp_path):
    pixels = np.float32(Image.fromarray(NHWC[0]).resize((64, 48)))
    nchw, nhwc = spec("x", "float32", 1, 3, 48, 64), spec("x", "float32", 1, 48, 64, 3)
    for stored, right, wrong in ((pixels, nhwc, nchw), (pixels.transpose(2, 0, 1), nchw, nhwc)):
        save(tmp_path / "a.bin", stored)
        np.testing.assert_array_equal(first(tmp_path, right)[0], stored)
        assert f"Pass --layout {right.layout}" in refusal(tmp_path, [wrong])


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: a quarter turn clockwise puts the bright top half on the right
    Image.fromarray(np.repeat(np.uint8([255, 0]), 24).reshape(8, 6)).save(tmp_path / "a.JPG", exif=exif)
    assert first(tmp_path, color="rgb", scale="1/255")[0, 0, 0].round().tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    "bad",
    [{"scale": "1/0"}, {"scale": ""}, {"mean": "nan"}, {"size": "640"}, {"raw_dtype": "object"}, {"colour": "rgb"}],
)
def test_bad_options_are_refused(bad):
    with pytest.raises(pydantic.ValidationError):
        SampleOptions(**bad)


def test_the_same_samples_give_the_same_plan_in_every_layout(tmp_path):
    net = Net(x=[1, 3, 8, 8])
    pixels = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    arrays = pixels.transpose(0, 3, 1, 2)[:, None] / np.float32(256)
    x = net.conv("x", channels=(3, 8))
    for _ in range(40):
        x = net.conv(x)
    quants = make_twins(tmp_path, net.model(x), [{"x": array} for array in arrays])
    writers = {
        "npy/{}.npy": lambda path, at: np.save(path, arrays[at, 0]),
        "raw/{}.bin": lambda path, at: arrays[at].tofile(path),
        "dump/x/{}.npy": lambda path, at: np.save(path, arrays[at]),
        "onnx/test_data_set_{}/input_0.pb": lambda path, at: onnx.save_tensor(
            numpy_helper.from_array(arrays[at]), path
        ),
        "png/{}.png": lambda path, at: Image.fromarray(pixels[at]).save(path),
    }
    for pattern, write in writers.items():
        for index in range(len(arrays)):
            (tmp_path / pattern.format(index)).parent.mkdir(parents=True, exist_ok=True)
            write(tmp_path / pattern.format(index), index)
    np.save(tmp_path / "stack.npy", arrays)
    (tmp_path / "dataset.txt").write_text("".join(f"./npy/{index}.npy\n" for index in range(12)))
    (tmp_path / "input_list.txt").write_text("".join(f"x:=raw/{index}.bin\n" for index in range(12)))
    expected = run_inline(**quants.options(goal=60))["overrides"]
    assert len(expected) > 5
    for name in ("npy", "raw", "dump", "onnx", "png", "stack.npy", "dataset.txt", "input_list.txt"):
        pictures = {"color": "rgb", "scale": "1/256"} if name == "png" else {}
        assert run_inline(**quants.options(goal=60, samples=tmp_path / name, **pictures))["overrides"] == expected, name
