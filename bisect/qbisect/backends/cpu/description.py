"""A CPU's plan in result.json. It has an override for each layer, as none of the user's quantizers is left."""

from collections import defaultdict
from collections.abc import Mapping

from qbisect import schema
from qbisect.backends.cpu.builder import Builder
from qbisect.backends.cpu.choices import UINT8, Choice, Choices
from qbisect.backends.overrides import describe_qparams
from qbisect.backends.protocols import Description
from qbisect.model.recipe import FLOAT
from qbisect.wording import tr
from qbisect_workers.graph.cpu_layers import Layer
from qbisect_workers.graph.cpu_weights import Fit
from qbisect_workers.graph.edits import QuantParams


def described(builder: Builder, choices: Choices, fits: Mapping[Layer, Fit]) -> Description:
    overrides = [_override(choice, fits.get(choice.layer, {})) for choice in choices]
    nodes: dict[str, list[str]] = defaultdict(list, {} if fits else {"float": []})
    for override in overrides:
        for remedy in override.remedies:
            nodes[remedy] += [reader.node for reader in override.readers]
    nodes |= {"one_token": builder.source.one_token} if fits and builder.source.one_token else {}
    given_up = 1 - sum(choice.saving for choice in choices) / (builder.most_saving or 1)
    return Description(
        overrides,
        [schema.Change(remedy=remedy, nodes=names, text=_words(remedy)) for remedy, names in nodes.items()],
        schema.Size(quantizers=len(choices) - len(fits), of=len(choices), constants=0, weights=0, cost=given_up),
    )


def _override(choice: Choice, fit: Fit) -> schema.Override:
    layer, scheme = choice.layer, choice.scheme
    remedies = ["float" if scheme is None else "dynamic" if scheme.dynamic else "static"]
    remedies += ["smooth"] * bool(scheme and (scheme.strength or scheme.centred))
    if "scale" in fit:
        qparams = describe_qparams(QuantParams((fit["scale"].item(),), (fit["zero"].item(),), 8, signed=False))
    else:
        qparams = describe_qparams(UINT8) | {
            "bits": 8 if scheme else FLOAT,
            "range": (0, 0),
            "scales": [],
            "zero_points": [],
        }
    readers = [schema.Reader(node=name, input=0) for name in layer.all_nodes]
    return schema.Override(
        node=layer.nodes[0], tensor=layer.input, remedy=remedies[0], remedies=remedies, readers=readers, **qparams
    )


def _words(remedy: str) -> str:
    return {
        "float": tr("These layers run in float."),
        "static": tr("These layers run in int8, with a fixed range for their input."),
        "dynamic": tr("These layers run in int8, and find the range of their input at each run."),
        "smooth": tr("The channels of these layers' inputs are scaled or shifted to a like range."),
        "one_token": tr("These nodes compute only the one token that the output needs. That changes no result."),
    }[remedy]
