"""A CPU's plan in result.json. It has an override for each layer, as none of the twin's quantizers is left."""

from collections import defaultdict

from qbisect import schema
from qbisect.plan.cpu import CpuPlan
from qbisect.plan.plan import Plan
from qbisect.targets.cpu.choices import UINT8, Choice
from qbisect.targets.overrides import describe_grid
from qbisect.twin.recipe import FLOAT
from qbisect.wording import tr
from qbisect_workers.graph.cpu_weights import Fit
from qbisect_workers.graph.edits import Grid


def restated(result: schema.Result, plan: Plan) -> schema.Result:
    if not isinstance(plan, CpuPlan):
        return result
    overrides = [_override(choice, plan.fits.get(choice.layer, {})) for choice in plan.rung]
    nodes: dict[str, list[str]] = defaultdict(list, {} if plan.fits else {"float": []})
    for override in overrides:
        for remedy in override.remedies:
            nodes[remedy] += [reader.node for reader in override.readers]
    nodes |= {"one_token": plan.one_token} if plan.one_token else {}
    floats = len(plan.rung) - len(plan.fits)
    changed = {
        "overrides": overrides,
        "changes": [schema.Change(remedy=remedy, nodes=names, text=_words(remedy)) for remedy, names in nodes.items()],
        "plan": schema.Size(quantizers=floats, of=len(plan.rung), constants=0, weights=0, cost=plan.cost),
        "culprits": [culprit.model_copy(update={"in_plan": True}) for culprit in result.culprits],
    }
    return result.model_copy(update=changed)


def _override(choice: Choice, fit: Fit) -> schema.Override:
    layer, way = choice.layer, choice.way
    remedies = ["float" if way is None else "dynamic" if way.dynamic else "static"]
    remedies += ["smooth"] * bool(way and (way.strength or way.centred))
    if "scale" in fit:
        grid = describe_grid(Grid((fit["scale"].item(),), (fit["zero"].item(),), 8, signed=False))
    else:
        grid = describe_grid(UINT8) | {"bits": 8 if way else FLOAT, "range": (0, 0), "scales": [], "zero_points": []}
    readers = [schema.Reader(node=name, input=0) for name in layer.nodes]
    return schema.Override(
        node=layer.nodes[0], tensor=layer.input, remedy=remedies[0], remedies=remedies, readers=readers, **grid
    )


def _words(remedy: str) -> str:
    return {
        "float": tr("These layers run in float."),
        "static": tr("These layers run in int8, with a fixed range for their input."),
        "dynamic": tr("These layers run in int8, and find the range of their input at each run."),
        "smooth": tr("The channels of these layers' inputs are scaled or shifted to a like range."),
        "one_token": tr("These nodes compute only the one token that the output needs. That changes no result."),
    }[remedy]
