"""What the tests of report.html ask of a page."""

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


def column(page, number):
    """Of the table of all layers."""
    return page.locator(f"#layers tbody tr:not([hidden]) td:nth-child({number})").all_text_contents()


def tab_reaches_everything(page):
    controls = page.locator("button, input, summary, .scroll").locator("visible=true")
    page.eval_on_selector("body", "body => body.addEventListener('focusin', () => body.stops = (body.stops ?? 0) + 1)")
    for _ in range(controls.count()):
        page.keyboard.press("Tab")
    stops = page.eval_on_selector("body", "body => body.stops")
    return stops == controls.count() and controls.last.evaluate("each => each.matches(':focus-visible')")
