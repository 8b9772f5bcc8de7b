"""report.html in a real Chromium."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from qbisect.report import render_report
from qbisect.report.worst_samples import SampleView
from qbisect.schema import Result
from results import VERDICTS, built, culprit, layer, override, values, window

PHONE, LAPTOP, A4 = (375, 740), (1280, 680), (700, 1000)
# Texts whose contrast with what lies behind them is under WCAG's 4.5. A canvas resolves any CSS colour.
FAINT_TEXTS = """() => {
  const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (const colour of colours) { paint.fillStyle = colour; paint.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) => each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : ["white"];
  return [...document.querySelectorAll("body *:not(script, title)")].filter((each) => {
    if (![...each.childNodes].some((node) => node.data?.trim())) return false;
    const ratio = light([getComputedStyle(each)[each.ownerSVGElement ? "fill" : "color"]]) / light(behind(each));
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((each) => each.outerHTML);
}"""
CUT_OFF = """() => [...document.querySelectorAll("section, .scroll, table")]
  .filter((each) => each.scrollWidth > each.clientWidth + 1 || each.scrollHeight > each.clientHeight + 1)
  .map((each) => each.outerHTML.slice(0, 80))"""
CHROMIUM = shutil.which("chromium")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    # With the older spelling, ~NOTFOUND, names still reach the resolver, which probes a public IPv6 address.
    "--host-resolver-rules=MAP * ^NOTFOUND",
]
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

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(scope="module")
def tab(browser):
    """With all that it should never do: a request, a dialog or a console message."""
    page, events = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("request", lambda request: request.url.endswith("/report.html") or events.append(request))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happened: events.append(happened))
    return page, events


@pytest.fixture
def show(tab, tmp_path):
    (page, events), file = tab, tmp_path / "report.html"
    events.clear()

    def open_report(result, config="{}", views=(), size=PHONE, media="screen", scheme="light"):
        file.write_text(render_report(Result.model_validate(result), "config.json", config, views), encoding="utf-8")
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.emulate_media(media=media, color_scheme=scheme)
        page.goto(file.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways"
        return page

    yield open_report
    assert events == []


def column(page, number):
    return page.locator(f"#layers tbody tr:not([hidden]) td:nth-child({number})").all_text_contents()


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


@pytest.mark.parametrize("target", ["ort", "hb_mapper"])
@pytest.mark.parametrize(("verdict", "ship"), [*zip(VERDICTS, ["Yes", "Yes", "No", "No"], strict=True)])
def test_the_first_screen_answers(show, verdict, ship, target):
    for size in (PHONE, LAPTOP):
        page = show(values(verdict, target), size=size)
        assert page.inner_text("#ship b") == ship
        for part in ("#file", "#scores", "#next li"):
            box = page.locator(part).first.bounding_box()
            assert box["y"] + box["height"] <= size[1], part
    assert re.search(r"float\s+reference.*int8\s+12.5 dB.*2.00 ms", page.inner_text("#scores"), re.DOTALL)
    assert page.locator("#plan").count() == (verdict in ("fixed", "out_of_reach"))


def test_every_figure_says_how_it_was_got_and_on_which_samples(show):
    page = show(values())
    expect(page.locator("#legend")).to_contain_text(re.compile("8 held-out samples.*Measured on ONNX Runtime"))
    for name in ("frontier", "budget", "culprits", "graph", "bisection", "layers", "samples"):
        assert re.search("Simulated|Measured", text := page.inner_text(f"#{name}")) and "search's" in text


def test_the_page_names_no_folder_of_its_maker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tmp_path.name not in render_report(Result.model_validate(values()), "config.json", "{}")


def test_the_demo_shows_the_boxes_that_int8_lost(tab, demo):
    page, _ = tab
    page.goto((demo[0] / "report.html").as_uri())
    boxes = [page.locator("#samples figure").nth(index).locator("rect").count() for index in range(3)]
    assert boxes[0] == boxes[2] > 0 == boxes[1]


def test_a_box_lies_on_its_place_in_the_image(show):
    page = show(
        values(), views=sample_views("boxes", [[0.25, 0.5, 0.75, 1, 0.9, 7]], [[0, 0, 0.2, 0.2, 0.5, 7]]), size=LAPTOP
    )
    assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)") == [64] * 3
    assert page.locator(".scene text").all_text_contents() == ["7: 0.90", "7: 0.50", "7: 0.90"]
    assert page.locator("figure:has(rect.wrong) p").all_text_contents() == ["Missed: 1. Extra: 1."]
    image, box = (page.locator(f".scene {part}").first.bounding_box() for part in ("img", "rect"))
    assert box["x"] - image["x"] == pytest.approx(image["width"] / 4, abs=2)
    assert box["y"] - image["y"] == pytest.approx(image["height"] / 2, abs=2)


def test_masks_classes_and_values_are_side_by_side(show):
    page = show(values(), views=sample_views("mask", [[0, 1], [1, 1]], [[0, 1], [0, 1]]))
    assert page.locator("figure p").all_text_contents() == ["Pixels that differ: 25.0%", "Pixels that differ: 0.0%"]
    page = show(values(), views=sample_views("classes", [[3, 0.9], [5, 0.1]], [[5, 0.6], [3, 0.4]]))
    assert page.locator("li:has(mark)").all_text_contents() == ["class 3: 0.9", "class 3: 0.4", "class 3: 0.9"]
    page = show(values(), views=sample_views("values", [2.0], [2.0]))
    assert page.locator(".values polyline").count() == 5


def test_no_share_is_over_100_percent(show):
    result = values()
    result["bisection"]["rounding"]["error"] = 12.86  # errors that multiply: the whole is 14 times its parts
    result["gap_closed"] |= {"value": 14.26, "interval": [-30, 90]}
    result["plan"] = result["plan"] | {"cost": 14.26}
    text = show(result).inner_text("main")
    assert max(map(float, re.findall(r"([\d.]+)%", text))) == 100
    assert "14.3 times that of all int16" in text and "do not add up" in text


@pytest.mark.parametrize(("remedy", "words"), [("float", "kept in float"), ("new_remedy", "new remedy")])
def test_a_layer_has_one_remedy_and_one_share_in_every_section(show, remedy, words):
    page = show(values(overrides=[override("conv_2", remedy)], culprits=[culprit("conv_2", 0.6, "clipping")]))
    assert page.inner_text("article .badge.plan") == f"plan: {words}"
    assert page.inner_text("#plan td.text") == words
    assert [column(page, number)[2] for number in (3, 4, 5)] == ["60.0%", "clipping", words]


def test_an_override_that_the_compiler_refused_is_nowhere_shown_as_applied(show):
    builds = [built("int8", 2000, 12.5), built("plan", 2500, 31.0, refused=["conv_2_out"])]
    page = show(values("fixed", "hb_mapper", builds=builds, culprits=[culprit("conv_2", in_plan=False)]))
    for said in (page.inner_text("article h3"), page.inner_text("#plan td.text"), column(page, 5)[2]):
        assert said.endswith("int16 was refused")


def test_culprits_of_several_blocks_share_a_card(show):
    card = show(crowded()).locator("article").last
    expect(card.locator("h3")).to_contain_text(re.compile(r"stages.\*/blocks.\*/.*in 2 blocks", re.DOTALL))
    assert card.locator("li").count() == 2 and "2.0% of the error" in card.inner_text()


def test_clipped_values_are_marked(show):
    clipped = culprit("conv_2", cause="clipping", range=[-4, 2])
    page = show(values("out_of_reach", culprits=[clipped]))
    assert (page.locator("article rect.clipping").count(), page.locator("article rect.kept").count()) == (1, 2)


def test_builds_are_all_listed_and_drawn_where_they_have_a_latency(show):
    result = crowded()
    result["builds"].append(built("candidate", None, None, objection="It failed to build."))
    page = show(result)
    expect(page.locator("#builds circle")).to_have_count(4)
    assert [text.strip() for text in page.locator("#builds td:nth-child(4)").all_text_contents()][-2:] == [
        "3.000",
        "\N{EN DASH}",
    ]
    expect(page.locator("#builds td.text")).to_contain_text(["shift out of range", "failed to build"])


@pytest.mark.parametrize(("latency_us", "points"), [(None, 0), (2000, 1)])
def test_a_lone_build_needs_no_others(show, latency_us, points):
    page = show(values("healthy", "hb_mapper", builds=[built("int8", latency_us, 30.0)]))
    expect(page.locator("#builds circle")).to_have_count(points)


def test_layers_sort_by_value_with_the_unprobed_last(show):
    rows = [("n10", 9.0, None, None), ("n2", -3.0, 2e-7, 0), ("n1", 100.0, 0.5, 0), ("n3", 9.01, None, 0.02)]
    layers = [layer(node, local_db=db, share=share, window_share=most) for node, db, share, most in rows]
    page = show(values(layers=layers, culprits=[], overrides=[]))
    assert column(page, 3) == ["\N{EN DASH}", "<0.1%", "50.0%", "≤ 2.0%"]
    for title, order in [
        ("local dB", "n2 n10 n3 n1"),
        ("local dB", "n1 n3 n10 n2"),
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
    controls = page.locator("button, input, summary, .scroll:visible")
    for index in range(controls.count()):
        page.keyboard.press("Tab")
        assert controls.nth(index).evaluate("each => each.matches(':focus-visible')"), index
    page.focus("#filter")
    page.keyboard.type("conv_")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert column(page, 2) == ["conv_3", "conv_2", "conv_1", "conv_0"]


def test_the_chinese_page_says_that_a_machine_translated_it(show):
    page = show(crowded() | {"lang": "zh"})
    assert (page.get_attribute("html", "lang"), page.inner_text("h1")) == ("zh-CN", "已修复")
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
    assert name in page.locator("#frontier svg").first.get_attribute("aria-label")


def test_the_config_is_copied_as_it_is(show):
    config = '\nnode_info:\n  "a: b #c <&>": {ON: BPU}\n'
    page = show(values(), config)
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == config
