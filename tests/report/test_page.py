"""report.html in a real Chromium, on made-up results with what real runs seldom have."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from pages import A4, CUT_OFF, FAINT_TEXTS, column, tab_reaches_everything
from qbisect.job.output_folder import write_files
from qbisect.report import render_report
from qbisect.report.worst_samples import SampleView
from qbisect.schema import Result
from results import built, culprit, layer, override, values, window

HOSTILE = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</title></svg></pre><hr>&amp;",
    "[red] a: b #c {{ 7 * 7 }} {0}",
    "检测头/卷积",
    "long" * 150,
]
USERS_TEXT = {"node", "tensor", "op", "first", "last", "part", "sample", "remedy", "summary", "float", "quantized"}
USERS_TEXT |= {"name", "objection", "notes", "advice", "warnings", "refused", "text", "nodes", "cause"}


@pytest.fixture
def show(visit, tmp_path):
    (tmp_path / ".qbisect").mkdir()

    def open_report(result, config="{}", views=(), **screen):
        backend = SimpleNamespace(file="config.json", config=lambda plan: config, how_to_apply="Use {}.".format)
        write_files(tmp_path, render_report(Result.model_validate(result), backend, views))
        return visit(tmp_path, **screen)

    return open_report


def sort_by(page, title):
    page.locator("#layers th button", has_text=title).click()


def renamed(value, name, is_users=False):
    if isinstance(value, dict):
        return {key: renamed(item, name, key in USERS_TEXT) for key, item in value.items()}
    if isinstance(value, list):
        return [renamed(item, name, is_users) for item in value]
    return name if is_users and isinstance(value, str) else value


def crowded():
    """A result with every section, and with long names."""
    name = "/model/backbone/stages.2/blocks.{}/attention/output/dense/MatMul"
    fault = {"node": "head", "warnings": ["shift out of range"]}
    result = values("fixed", "hb_mapper", notes=["Too few samples."])
    result["builds"].append(built("candidate", 3000, 20.0, refused=["stem"], compiler_faults=[fault], objection="no"))
    result["changes"] = [{"remedy": "mask", "nodes": ["add"], "text": "The mask is smaller."}]
    result["culprits"] += [culprit(name.format(index), 0.01, in_plan=False, warnings=["odd"]) for index in range(2)]
    result["layers"] += [layer(name.format(index)) for index in range(30)]
    return result


def sample_views(kind, expected, got):
    views = {"float": np.array(expected), "int8": np.array(got), "plan": np.array(expected)}
    return [SampleView("cat.jpg", Image.new("RGB", (64, 48), "gray"), kind, views)]


def test_every_figure_says_how_it_was_got_and_on_which_samples(show):
    page = show(values())
    for name in ("frontier", "budget", "culprits", "graph", "bisection", "layers", "samples"):
        assert re.search("Simulated|Measured", text := page.inner_text(f"#{name}")) and "search's" in text


def test_boxes_masks_classes_and_values_are_side_by_side(show):
    page = show(values(), views=sample_views("boxes", [[0.25, 0.5, 0.75, 1, 0.9, 7]], [[0, 0, 0.2, 0.2, 0.5, 7]]))
    texts = page.locator("figure div")
    assert texts.all_text_contents() == ["Boxes: 1", "Missed: 1. Extra: 1.", "Missed: 0. Extra: 0."]
    show(values(), views=sample_views("mask", [[0, 1], [1, 1]], [[0, 1], [0, 1]]))
    assert texts.all_text_contents() == ["", "Pixels that differ: 25.0%", "Pixels that differ: 0.0%"]
    show(values(), views=sample_views("classes", [[3, 0.9], [5, 0.1]], [[5, 0.6], [3, 0.4]]))
    assert texts.all_text_contents() == ["", "", "Another best class.", "The same best class."]
    show(values(), views=sample_views("values", [2.0], [2.0]))
    assert page.locator("figure img:visible").count() == 4


def test_no_share_is_over_100_percent(show):
    result = values()
    result["bisection"]["rounding"]["error"] = 12.86  # errors that multiply: the whole is 14 times its parts
    text = show(result).inner_text("main")
    assert max(map(float, re.findall(r"([\d.]+)%", text))) == 100
    assert "do not add up" in text


@pytest.mark.parametrize(("remedy", "words"), [("float", "kept in float"), ("new_remedy", "new remedy")])
def test_a_layer_has_one_remedy_and_one_share_in_every_section(show, remedy, words):
    page = show(values(overrides=[override("conv_2", remedy)], culprits=[culprit("conv_2", 0.6, "clipping")]))
    assert page.inner_text("article .badge.plan") == f"plan: {words}"
    assert page.inner_text("#plan summary b") == words
    assert [column(page, number)[2] for number in (3, 4, 5)] == ["60.0%", "clipping", words]


def test_an_override_that_the_compiler_refused_is_nowhere_shown_as_applied(show):
    builds = [built("int8", 2000, 12.5), built("plan", 2500, 31.0, refused=["conv_2_out"])]
    page = show(values("fixed", "hb_mapper", builds=builds, culprits=[culprit("conv_2", in_plan=False)]))
    for said in (page.inner_text("article h3"), column(page, 5)[2]):
        assert said.endswith("16 bits were refused")


def test_culprits_of_several_blocks_share_a_card(show):
    card = show(crowded()).locator("article").last
    expect(card.locator("h3")).to_contain_text(re.compile(r"stages.\*/blocks.\*/.*in 2 blocks", re.DOTALL))
    assert card.locator("li").count() == 2 and "2.0% of the error" in card.inner_text()


def test_clipped_values_are_marked(show):
    clipped = culprit("conv_2", cause="clipping", range=[-4, 2])
    page = show(values("out_of_reach", culprits=[clipped]))
    assert (page.locator("article rect.clipping").count(), page.locator("article rect.kept").count()) == (1, 2)


def test_the_chosen_build_comes_first_and_only_builds_of_its_level_are_drawn(show):
    builds = [built("int8", 1500, 12.5, optimize_level="O3"), built("candidate", None, None, error="No memory.")]
    page = show(values("fixed", "hb_mapper", builds=[*builds, built("all_int16", 8e3, 35.0), built("plan", 2e3, 31.0)]))
    assert page.locator("#builds .key").all_text_contents() == ["plan", "int8", "all 16-bit", "other plan"]
    assert page.locator("#latency .label").all_text_contents() == ["plan: 31.0 dB", "all 16-bit: 35.0 dB"]


def test_layers_sort_by_value_with_the_unprobed_last(show):
    rows = [("n10", 9.0, None, None), ("n2", -3.0, 2e-7, 0), ("n1", 100.0, 0.5, 0), ("n3", 9.01, None, 0.02)]
    layers = [layer(node, local_db=db, share=share, window_share=most) for node, db, share, most in rows]
    page = show(values(layers=layers, culprits=[], overrides=[], bisection={}))
    assert column(page, 3) == ["\N{EN DASH}", "<0.01%", "50.0%", "≤ 2.0%"]
    for title, order in [
        ("local SQNR", "n2 n10 n3 n1"),
        ("local SQNR", "n1 n3 n10 n2"),
        ("share", "n1 n2 n3 n10"),
        ("share", "n3 n2 n1 n10"),
        ("node", "n1 n2 n3 n10"),
        ("#", "n10 n2 n1 n3"),
    ]:
        sort_by(page, title)
        assert column(page, 2) == order.split()


def test_the_filter_finds_any_culprit_by_its_words_and_not_by_numbers(show):
    page = show(values(culprits=[culprit("head_45", cause="weights", tensor="head.weight")]))
    for typed, found in [("45", ["head_45"]), (" HEAD.weight ", ["head_45"]), ("conv int16", ["conv_2"]), ("zz", [])]:
        page.fill("#filter", typed)
        assert (column(page, 2), page.inner_text("#shown")) == (found, str(len(found)))


def test_the_filter_takes_a_heading_with_a_star_and_no_other_sign_as_a_pattern(show):
    page = show(crowded())
    for typed, count in [(page.locator("article h3 code").last.inner_text(), 30), ("conv.", 0), ("(", 0), ("*", 37)]:
        page.fill("#filter", typed)
        assert len(column(page, 2)) == count, typed


def test_one_bad_layer_in_1000_can_be_seen_and_found(show):
    layers = [layer(f"conv_{index}") for index in range(1000)]
    layers[723] |= {"local_db": 3.0, "share": 0.9}
    page = show(values(layers=layers, culprits=[], bisection={"rounding": window(0, 1000, fault=723)}))
    assert page.locator("#graph circle").count() <= 250
    expect(page.locator("#graph circle", has_text="conv_723")).to_be_visible()
    assert page.locator(".icicle svg", has_text="% conv_723").last.locator("rect").bounding_box()["width"] > 5
    page.eval_on_selector("#layers .scroll", "box => box.scrollTop = 9000")
    sort_by(page, "share")
    expect(page.locator("#layers td", has_text="conv_723").first).to_be_in_viewport()
    page.fill("#filter", "CONV_72")
    assert (page.inner_text("#shown"), column(page, 2)[:2]) == ("11", ["conv_723", "conv_72"])


@pytest.mark.parametrize(("media", "scheme"), [("screen", "light"), ("screen", "dark"), ("print", "dark")])
def test_all_text_can_be_read(show, media, scheme):
    for result in (crowded(), values("out_of_reach"), values("not_quantization")):
        page = show(result, views=sample_views("classes", [[3, 0.9]], [[5, 0.6]]), size=A4, media=media, scheme=scheme)
        assert page.evaluate(FAINT_TEXTS) == []
    is_dark = page.evaluate("getComputedStyle(document.documentElement).colorScheme") == "dark"
    assert is_dark == ((media, scheme) == ("screen", "dark"))


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_nothing_is_cut_off_in_print(show, lang):
    page = show(crowded() | {"lang": lang}, config="long: " + "x" * 400, size=A4, media="print")
    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate(CUT_OFF) == []
    assert page.locator("details:not([open])").count() == 0


def test_the_keyboard_reaches_and_works_everything(show):
    page = show(crowded())
    assert tab_reaches_everything(page)
    page.focus("#filter")
    page.keyboard.type("conv_")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert column(page, 2) == ["conv_3", "conv_2", "conv_1", "conv_0"]


def test_the_chinese_page_says_that_a_machine_translated_it(show):
    page = show(crowded() | {"lang": "zh"})
    assert (page.get_attribute("html", "lang"), page.inner_text("h1 b")) == ("zh-CN", "可以")
    expect(page.locator("#translated")).to_be_in_viewport()


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_names_stay_text(show, name):
    def shown(text):
        views = sample_views("boxes", [[0, 0, 1, 1, 1, 0]], np.zeros((0, 6)))[0]
        return show(renamed(crowded(), text), text, [SampleView(text, views.image, views.kind, views.views)])

    elements = "[...document.querySelectorAll('*')].map(element => [element.tagName, ...element.getAttributeNames()])"
    harmless = shown("harmless").evaluate(elements)
    page = shown(name)
    assert page.evaluate(elements) == harmless
    assert page.title() == f"qbisect: {name}"
    assert set(column(page, 2)) == {name}
    for place in ("article h3 code", "#graph circle title", "#bisection title", "#samples h3", "#config pre"):
        assert name in page.locator(place).first.text_content()
    assert name in page.locator("#latency svg").first.get_attribute("aria-label")


def test_the_config_is_copied_as_it_is(show):
    config = '\nnode_info:\n  "a: b #c <&>": {ON: BPU}\n'
    page = show(values(), config)
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == config
