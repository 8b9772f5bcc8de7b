"""What is said of each tensor. Every section reads it here, so that no two can disagree."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qbisect import schema
from qbisect.report import terms
from qbisect.wording import tr

# As in /encoder/layer.3/MatMul. A number at the end, as in Conv_3, only tells unrelated nodes apart.
BLOCK_INDEX = re.compile(r"(?<=[./_])\d+(?=[./].*[A-Za-z])")


@dataclass(frozen=True)
class Entry:
    node: str
    tensor: str
    share: float | None
    cause: str
    remedy: str
    layer: schema.Layer | None  # weights and the compiler's units have none


@dataclass(frozen=True)
class Repeat:
    """One culprit, or those that have the same place and the same cause in several blocks of the model."""

    name: str
    culprits: list[schema.Culprit]

    @property
    def share(self) -> float:
        return sum(culprit.share for culprit in self.culprits)


def remedies(result: schema.Result) -> dict[str, str]:
    """What the plan does, by tensor."""
    done = defaultdict[str, list[str]](list)
    for override in result.overrides:
        done[override.tensor] += override.remedies or [override.remedy]
    words = {tensor: ", ".join(map(terms.remedy, dict.fromkeys(names))) for tensor, names in done.items()}
    refused = (tensor for build in result.builds if build.model == "plan" for tensor in build.refused)
    return words | {tensor: tr("int16 was refused") for tensor in refused if tensor in words}


def fate(culprit: schema.Culprit, done: Mapping[str, str]) -> str:
    """What the plan does about it. A change elsewhere in the model can cure it too."""
    return done.get(culprit.tensor, tr("changed") if culprit.in_plan else tr("not changed"))


def entries(result: schema.Result) -> list[Entry]:
    """The layers in graph order, then all else that the report names, so that the filter finds it."""
    done, found = remedies(result), []
    blamed, raised = defaultdict(list), {layer.tensor for layer in result.layers if layer.raised}
    for culprit in result.culprits:
        blamed[culprit.node, culprit.tensor].append(culprit)
    layers = [((layer.node, layer.tensor), layer) for layer in result.layers]
    others = dict.fromkeys([*blamed, *((override.node, override.tensor) for override in result.overrides)])
    for name, _ in layers:
        others.pop(name, None)
    for (node, tensor), layer in [*layers, *others.items()]:
        culprits = blamed[node, tensor]
        share = sum(culprit.share for culprit in culprits) if culprits else layer.share if layer else None
        causes = ", ".join(terms.cause(culprit.cause) for culprit in culprits)
        remedy = next((fate(culprit, done) for culprit in culprits if culprit.in_plan), done.get(tensor, ""))
        if layer and not layer.raised and tensor in raised:  # the plan changes another quantizer of this tensor
            remedy = ""
        found.append(Entry(node, tensor, share, causes, remedy, layer))
    return found


def repeats(culprits: Sequence[schema.Culprit]) -> list[Repeat]:
    """Worst first."""
    alike = defaultdict(list)
    for culprit in culprits:
        # An exporter may just number its tensors, as in onnx::MatMul_1346.
        alike[BLOCK_INDEX.sub("*", culprit.node), re.sub(r"\d+", "", culprit.tensor), culprit.cause].append(culprit)
    found = [Repeat(key[0] if len(group) > 1 else group[0].node, group) for key, group in alike.items()]
    return sorted(found, key=lambda repeat: -repeat.share)
