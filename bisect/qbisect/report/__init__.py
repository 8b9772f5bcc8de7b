"""report.html, an offline page made from a run's result, and the images of its worst samples in a folder beside it."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from qbisect import schema, wording
from qbisect.backends.protocols import Backend
from qbisect.job.output_folder import REPORT
from qbisect.report import charts, figures, ledger, panels, terms
from qbisect.report.answer import answer
from qbisect.report.worst_samples import SampleView

IMAGES = "report_images"


def render_report(result: schema.Result, backend: Backend, views: Sequence[SampleView] = ()) -> dict[str, bytes]:
    """The files, by their place in the output folder."""
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "score": lambda value, unit=result.metric.unit: figures.score(value, unit),
        "number": wording.number,
        "percent": wording.percent,
        "span": wording.span,
    }
    style, script = (files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    with wording.speaking(result.lang):
        samples = [
            (view, {f"{IMAGES}/{number}_{name}.jpg": (name, panel) for name, panel in panels.panels(view).items()})
            for number, view in enumerate(views, 1)
        ]
        page = environment.get_template("page.html").render(
            dict(result),
            result=result,
            backend=backend,
            tr=wording.tr,
            charts=charts,
            figures=figures,
            ledger=ledger,
            panels=panels,
            terms=terms,
            said=answer(result, Path()),  # reports get passed around, so paths are relative to the folder
            samples=samples,
            images=IMAGES,
            style=style,
            script=script,
            policy=f"default-src 'none'; img-src 'self' file:; style-src {_digest(style)}; "
            f"script-src {_digest(script)}; base-uri 'none'; form-action 'none'",
        )
    drawn = {path: panel.jpeg for _, shown in samples for path, (_, panel) in shown.items()}
    return {REPORT: page.encode(errors="replace"), **drawn}


def _digest(source: str) -> str:
    """With it, a content security policy allows this inline source and no other."""
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
