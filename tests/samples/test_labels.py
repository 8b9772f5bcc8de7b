import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from jobs import run_inline
from models import Net, make_twins
from qbisect import InputError
from qbisect.cluster.parcel import make_parcel, write_archive
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.samples import InputSpec, Sample, SampleOptions, find_samples
from qbisect.samples.images import letterbox_frame, read_image
from qbisect.samples.labels import read_boxes, read_classes
from qbisect.samples.labels.records import by_name
from scores import outputs_of

NAMES = ["ant", "bee", "cat", "dog"]


def named(*names):
    return [Sample(name, dict) for name in names]


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def values(result):
    return {score["model"]: score["value"] for score in result["labels"]["scores"]}


@pytest.mark.parametrize(
    "text",
    [
        "b 1.jpg 2\na.jpg 0\nc.jpg 1\n",
        "0\n2\n",
        "Test set\n\nid,Label,note,File Name\n5,0,,a.jpg\n6,2,checked,b 1.jpg\n",
        "label\n0\n2\n",
        "0.000000000000000000e+00\n2.000000000000000000e+00\n",
        "sep=,\nMy pets\nbreed,id\nant,a\ncat,b\N{NO-BREAK SPACE}1\nbee,c\n",
        "photo,kind\na,ant\nb 1,cat\nc,bee\n",
        "a.jpg \N{FULLWIDTH DIGIT ZERO}\nb 1.jpg 2\n",
        "id,breed\na,ant\nb 1,cat\nc,bee\n",
        "\ufefffile,label\r\nval\\A.JPG,0\r\n\r\nval\\b 1.jpg,2\r\n",
        '"file";"label";\n"a.jpg";"0";\n;;\n"b 1.jpg";"2.0";\n',
        "# image\tclass\na\t0\nb 1\t2\n",
        "file, name\na.png, ant\nb 1.png, sea cat\nc.png, bee\n",
    ],
)
def test_a_list_gives_each_sample_its_class(tmp_path, text):
    assert read_classes(written(tmp_path / "list.csv", text), named("a.npy", "b 1.jpg.bin"), 3).values == [0, 2]


def test_an_array_gives_the_classes_in_order(tmp_path):
    np.save(tmp_path / "labels.npy", [[2], [1]])
    assert read_classes(tmp_path / "labels.npy", named("x.npy[0]", "x.npy[1]"), 3).values == [2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg 0\nb.jpg 3\n", "no class 3.*from 0 to 2"),
        ("0\n1\n2\n", "3 labels for 2 samples"),
        ("a.jpg 0\n1\nb.jpg 1\n", "line 2"),
        ("a.jpg,0,1\nb.jpg,1,0\n", "more columns"),
        ("a.jpg\nb.jpg\nc.jpg\n", "line 1.*then a label"),
        ("file,label\na.jpg,\nb.jpg,1\n", "line 2"),
        ("a.jpg 0\nb.jpg l\nc.jpg 2\n", "'l' is no class number"),
        ("a.jpg ant\nb.jpg bee\n", "2 classes and the model has 3.*classes.txt"),
        ("x/a.jpg 0\ny/a.jpg 1\n", "all fit the sample a.npy"),
        ("0\n1.5\n", "no class 1.5"),
        ("id,breed\na,ant\nb,bee\n", "2 classes and the model has 3"),
        ("# nothing\n", "holds no labels"),
    ],
)
def test_a_list_that_leaves_doubt_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_classes(written(tmp_path / "list.txt", text), named("a.npy", "b.npy"), 3)


def test_class_folders_are_numbered_by_their_names_or_by_a_file(tmp_path):
    samples = named(*(written(tmp_path / name / "0.jpg", "").as_posix() for name in ("dog", "bee")))
    assert read_classes(tmp_path, samples, 2).values == [1, 0]
    written(tmp_path / "Classes.TXT", "\n".join(NAMES))
    assert read_classes(tmp_path, samples, 4).values == [3, 1]


def test_a_class_may_have_any_name_and_a_cover_is_no_sample(tmp_path):
    for name in ("cover.png", "label/0.png", "license/0.png", "node.json/0.png"):
        Image.new("L", (2, 2)).save(written(tmp_path / name, ""))
    written(tmp_path / "__MACOSX/label/._0.png", "")
    written(tmp_path / "classes.txt", "node.json\nlicense\nlabel")
    found = find_samples(tmp_path, [InputSpec("x", np.dtype("uint8"), (1, 1, 2, 2))], SampleOptions(labels=tmp_path))
    assert read_classes(tmp_path, found.samples, 3).values == [2, 1, 0]
    assert found.notes[1].endswith(": __MACOSX, cover.png.")


@pytest.mark.parametrize("labels", ["", "labels", "more/labels.csv"])
def test_label_files_that_are_read_are_not_called_skipped(tmp_path, labels):
    np.save(tmp_path / "a.npy", [1.0])
    written(tmp_path / (labels if "." in labels else f"./{labels}/a.txt"), "")
    inputs = [InputSpec("x", np.dtype("float32"), (1,))]
    assert find_samples(tmp_path, inputs, SampleOptions()).notes
    assert not find_samples(tmp_path, inputs, SampleOptions(labels=tmp_path / labels)).notes


def test_labels_with_one_file_name_in_many_folders_are_matched_without_comparing_all_pairs():
    compared = []

    class Label(int):
        def __eq__(self, other):
            compared.append(other)
            return int(self) == int(other)

    names = [f"{number}/0.jpg" for number in range(2000)]
    found = by_name("labels", zip(names, map(Label, range(2000)), strict=True), named(*(f"val/{n}" for n in names)))
    assert list(map(int, found)) == list(range(2000)) and len(compared) < 2000


def coco(ids, **changes):
    return {
        "images": [{"id": 7, "file_name": "val/a.jpg", "width": 200, "height": 100}],
        "annotations": [{"image_id": 7, "category_id": ids[1], "bbox": [20, 20, 40, 40]} | changes],
        "categories": [{"id": each, "name": name} for each, name in zip(ids, NAMES, strict=False)],
    }


@pytest.mark.parametrize(
    ("ids", "count", "number"),
    [([1, 5, 9], 3, 1), ([1, 5, 9], 10, 5), ([4, 2, 3], None, 0), ([2, 18, 64], 91, 18), ([0, 1, 2], 2, 0)],
)
def test_coco_categories_get_the_models_numbers(tmp_path, ids, count, number):
    labels = read_boxes(written(tmp_path / "a.json", json.dumps(coco(ids))), named("a.npy", "b.npy"), count, 0)
    assert labels.values[1] is None and labels.notes and list(labels.values[0].classes) == [number]
    assert labels.values[0].corners == pytest.approx(np.array([[0.1, 0.2, 0.3, 0.6]]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Invalid JSON"),
        ("[]", "Give COCO's format"),
        (json.dumps(coco([1, 2], bbox=[1, 2, -3, 4])), r"annotations\[0\] bbox\[2\]"),
        (json.dumps(coco([1, 2], image_id=8)), "not listed"),
        (json.dumps(coco([1, 2])), "2 classes and the model has 80"),
    ],
)
def test_bad_coco_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_boxes(written(tmp_path / "a.json", text), named("a.npy"), 80, 0)


@pytest.mark.parametrize(
    ("line", "keypoints"),
    [("1 0.2 0.4 0.2 0.4", 0), ("1.0\t0.1 0.2 0.3 0.3 0.2 0.6\r\n", 32), ("1 .2 .4 .2 .4 .9 .9 2 .8 .8 2", 6)],
)
def test_yolo_boxes_outlines_and_poses_give_the_box(tmp_path, line, keypoints):
    written(tmp_path / "val/a.TXT", line)
    first, second = read_boxes(tmp_path, named("a.jpg", "b.jpg"), 2, keypoints).values
    assert first.corners == pytest.approx(np.array([[0.1, 0.2, 0.3, 0.6]]))
    assert (list(first.classes), len(second.classes)) == ([1], 0)


@pytest.mark.parametrize(
    ("line", "keypoints", "corners"),
    [
        ("0 .2 .4 .2 .4 .15 .25 2 .28 .55 1", 0, [0.1, 0.2, 0.3, 0.6]),
        ("0 .2 .4 .2 .4 .15 .25 .28 .55 0 0", 0, [0.1, 0.2, 0.3, 0.6]),
        ("0 .2 .4 .2 .4 .2 .4 .21 .41", 6, [0.1, 0.2, 0.3, 0.6]),
        ("0 .5 .5 .6 .5 .6 .6 .5 .6", 0, [0.5, 0.5, 0.6, 0.6]),
        ("0 .1 .1 .9 .1 .9 .9 .1 .9", 1, [0.1, 0.1, 0.9, 0.9]),
    ],
)
def test_a_pose_with_an_even_count_of_numbers_is_no_outline(tmp_path, line, keypoints, corners):
    written(tmp_path / "a.txt", line)
    assert read_boxes(tmp_path, named("a.jpg"), 1, keypoints).values[0].corners[0] == pytest.approx(corners)


@pytest.mark.parametrize("line", ["1 20 40 20 40", "1 0,2 0,4 0,2 0,4", "1 .2 .4 .2", "2 .2 .4 .2 .4", "1 nan 0 0 0"])
def test_a_bad_yolo_line_is_named(tmp_path, line):
    written(tmp_path / "a.txt", f"0 .5 .5 .1 .1\n{line}")
    with pytest.raises(InputError, match=r"a\.txt, line 2"):
        read_boxes(tmp_path, named("a.jpg"), 2, 0)


@pytest.fixture
def classifier(tmp_path):
    """With a planted fault. Its samples lie in a folder for each class, and some in the wrong one."""
    net = Net(x=[1, 8, 1, 1])
    quants = make_twins(tmp_path, net.model(net("Flatten", net.conv(net.conv("x", "first"), channels=(8, 4)))))
    quants.rescale("first_out", 200)
    classes = outputs_of(quants.float_model, quants.feeds).argmax(axis=2).ravel()
    classes[::5] = (classes[::5] + 1) % 4
    for index, kind in enumerate(classes):
        (quants.samples / NAMES[kind]).mkdir(exist_ok=True)
        shutil.move(quants.samples / f"{index}.npz", quants.samples / NAMES[kind])
    return quants, classes


def test_top1_is_that_of_the_three_model_files_on_the_held_out_samples(classifier):
    quants, classes = classifier
    result = run_inline(**quants.options(labels=quants.samples))
    held = np.argsort(classes, kind="stable")[3::4]
    files = {
        "float": quants.float_model,
        "int8": quants.quantized_model,
        "plan": quants.options()["output"] / "mixed.onnx",
    }
    picked = {name: outputs_of(file, quants.feeds).argmax(axis=2).ravel() for name, file in files.items()}
    assert values(result) == {name: np.mean((each == classes)[held]) for name, each in picked.items()}
    assert values(result)["int8"] < values(result)["float"] < 1
    assert (result["labels"]["metric"], result["labels"]["count"]) == ("top1", 8)
    assert "labels" not in run_inline(**quants.options())


def test_labels_that_fit_badly_are_refused_and_missing_ones_get_a_note(classifier, tmp_path):
    quants, _ = classifier
    scores = outputs_of(quants.float_model, quants.feeds)

    def run_with(classes):
        written(labels, "".join(f"{index}.jpg {kind}\n" for index, kind in enumerate(classes.ravel()[:24])))
        return run_inline(**quants.options(labels=labels, holdout=quants.samples))

    labels = tmp_path / "list.txt"
    assert "8 held-out samples have no label" in " ".join(run_with(scores.argmax(axis=2))["notes"])
    with pytest.raises(InputError, match="no better than chance"):
        run_with(scores.argmin(axis=2))
    with pytest.raises(InputError, match="no label for the held-out samples"):
        run_inline(**quants.options(labels=written(labels, "other.jpg 1")))


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (41, 17), (64, 49), (90, 71)])
def test_the_frame_is_where_the_letterbox_puts_the_image(tmp_path, size):
    Image.new("L", size, 255).save(tmp_path / "white.png")
    spec = InputSpec("x", np.dtype("f"), (1, 1, 48, 64))
    white = read_image(tmp_path / "white.png", spec, SampleOptions(resize="letterbox"))[0, ..., 0] == 255
    assert tuple(letterbox_frame(size, (64, 48))) == Image.fromarray(white).getbbox()


def detector(folder, resize):
    """A model that gives the one box that a 40x10 part of a 64x32 image, at 8,8, has in its 32x32 input."""
    table = np.full((1, 6, 21), 1e-5)
    table[0, :4] = [[16], [16], [4], [4]]
    table[0, :, 0] = [14, 13, 20, 10, 0, 0.9] if resize == "stretch" else [14, 14.5, 20, 5, 0, 0.9]
    net = Net(x=[1, 3, 32, 32])
    level = net("Reshape", net("GlobalAveragePool", net.conv("x", channels=(3, 1))), [1, 1, 1])
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (8, 32, 64, 3), np.uint8)
    feeds = [{"x": (each[:, :32].transpose(2, 0, 1)[None] / 255).astype("f")} for each in pixels]
    quants = make_twins(folder, net.model(net("Mul", net("Add", net("Mul", level, 1e-3), 1.0), table)), feeds)
    (folder / "images").mkdir()
    for index, each in enumerate(pixels):
        Image.fromarray(each).save(folder / f"images/{index}.PNG")
        written(folder / f"yolo/{index}.txt", f"1 {28 / 64} {13 / 32} {40 / 64} {10 / 32}")
    labels = coco([1, 3]) | {
        "images": [{"id": index, "file_name": f"{index}.png", "width": 128, "height": 64} for index in range(8)],
        "annotations": [{"image_id": index, "category_id": 3, "bbox": [16, 16, 80, 20]} for index in range(8)],
    }
    written(folder / "coco.JSON", json.dumps(labels))
    return quants.options(samples=folder / "images", resize=resize, color="rgb", scale="1/255")


@pytest.mark.parametrize("labels", ["yolo", "coco.JSON"])
@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_boxes_follow_the_image_through_its_resize(tmp_path, resize, labels):
    result = run_inline(**detector(tmp_path, resize), labels=tmp_path / labels)
    exact = result["labels"]["scores"][0]
    assert (result["labels"]["metric"], exact["model"], exact["value"], exact["map50"]) == ("map", "float", 1, 1)
    assert any("read as yolov8" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("labels", "resize", "message"),
    [("coco.JSON", None, "Pass --resize"), ("yolo", None, "Pass --resize"), ("yolo", "letterbox", "or COCO JSON")],
)
def test_the_resize_behind_an_array_is_never_guessed(tmp_path, labels, resize, message):
    options = detector(tmp_path, "stretch") | {"samples": tmp_path / "samples", "scale": None, "resize": resize}
    with pytest.raises(InputError, match=message):
        open_inputs(make_job(options | {"labels": tmp_path / labels}))


@pytest.mark.parametrize("labels", ["yolo", "coco.JSON", "classes"])
def test_labels_travel_with_a_submitted_job(tmp_path, labels, request):
    home, mirror = tmp_path, tmp_path.with_name(tmp_path.name + "-mirror")
    if labels == "classes":
        quants, _ = request.getfixturevalue("classifier")
        shutil.copytree(quants.samples, home / labels)
        options = quants.options()
    else:
        options = detector(home, "letterbox")
    parcel = make_parcel(make_job(options | {"labels": home / labels}))
    here = open_inputs(parcel.job).truth
    with mirror.with_suffix(".zip").open("w+b") as stream:
        write_archive(stream, parcel.files)
        zipfile.ZipFile(stream).extractall(mirror)
    shutil.rmtree(home)
    assert repr(open_inputs(parcel.job.model_copy(update={"mirror": mirror})).truth) == repr(here) != "None"
