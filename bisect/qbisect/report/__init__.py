"""report.html: one offline page, made from a run's result and the views of its worst samples."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from qbisect import schema, wording
from qbisect.report import charts, ledger, panels, terms
from qbisect.report.answer import answer, has_plan, is_proven, plan_in_words
from qbisect.report.worst_samples import SampleView


def render_report(result: schema.Result, config_name: str, config_text: str, views: Sequence[SampleView] = ()) -> str:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": lambda value: wording.figure(value, result.metric.unit),
        "number": wording.number,
        "percent": wording.percent,
        "span": wording.span,
    }
    style, script = (files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    with wording.speaking(result.lang):
        return environment.get_template("page.html").render(
            dict(result),
            result=result,
            tr=wording.tr,
            charts=charts,
            ledger=ledger,
            panels=panels,
            terms=terms,
            said=answer(result, Path()),  # reports get passed around, so paths are relative to the folder
            plan_in_words=plan_in_words(result) if has_plan(result) else None,
            proven=is_proven(result),
            views=views,
            config_name=config_name,
            config_text=config_text,
            style=style,
            script=script,
            policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}; "
            "base-uri 'none'; form-action 'none'",
        )


def _digest(source: str) -> str:
    """With it, a content security policy allows this inline source and no other."""
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
