"""What is said of each layer. Every section reads it here, so that no two can disagree."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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


def has_plan(result: schema.Result) -> bool:
    return bool(result.overrides or result.changes)


def is_float(result: schema.Result) -> bool:
    """Where int8 does not pay, the goal is out of reach and the plan is the float model itself."""
    is_whole = result.verdict == "out_of_reach" and result.plan.quantizers >= result.plan.of
    return is_whole and [change.remedy for change in changes(result)] == ["float"]


def has_own_scores(result: schema.Result) -> bool:
    """Whether the plan is another model than both int8 and float."""
    return has_plan(result) and not is_float(result)


def changes(result: schema.Result) -> list[schema.Change]:
    """All that the plan does, with the nodes of each kind. The result tells int16 only by its overrides."""
    told, untold = {change.remedy for change in result.changes}, defaultdict[str, list[str]](list)
    for override in result.overrides:
        for remedy in _remedies_of(override):
            if remedy not in told and override.node not in untold[remedy]:
                untold[remedy].append(override.node)
    listed = (schema.Change(remedy=remedy, nodes=nodes, text="") for remedy, nodes in untold.items())
    return [*listed, *(c.model_copy(update={"nodes": [*filter(None, c.nodes)]}) for c in result.changes)]


class Ledger:
    def __init__(self, result: schema.Result) -> None:
        self._result = result
        self._refused = {tensor for build in result.builds if build.model == "plan" for tensor in build.refused}
        self._of_tensor, self._of_node = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for override in result.overrides:
            self._of_tensor[override.tensor] += _remedies_of(override)
        placed = {(override.node, remedy) for override in result.overrides for remedy in _remedies_of(override)}
        for change in result.changes:
            for node in change.nodes:
                if (node, change.remedy) not in placed:
                    self._of_node[node].append(change.remedy)

    def done(self, node: str, tensor: str) -> str:
        """What the plan does to a tensor and to its node."""
        if tensor in self._refused:
            return tr("16 bits were refused")
        return ", ".join(map(terms.remedy, dict.fromkeys([*self._of_tensor[tensor], *self._of_node[node]])))

    def fate(self, culprit: schema.Culprit) -> str:
        """A change elsewhere in the model can cure it too."""
        return self.done(culprit.node, culprit.tensor) or (tr("changed") if culprit.in_plan else tr("not changed"))

    def entries(self) -> list[Entry]:
        """The layers in graph order, then all else that the report names, so that the filter finds it."""
        result, blamed, found = self._result, defaultdict(list), []
        raised = {layer.tensor for layer in result.layers if layer.raised}
        for culprit in result.culprits:
            blamed[culprit.node, culprit.tensor].append(culprit)
        layers = [((layer.node, layer.tensor), layer) for layer in result.layers]
        for (node, tensor), layer in [*layers, *((name, None) for name in self._others({name for name, _ in layers}))]:
            culprits = blamed[node, tensor]
            share = sum(culprit.share for culprit in culprits) if culprits else layer.share if layer else None
            causes = ", ".join(dict.fromkeys(terms.cause(culprit.cause) for culprit in culprits))
            remedy = next((self.fate(culprit) for culprit in culprits if culprit.in_plan), self.done(node, tensor))
            if layer and not layer.raised and tensor in raised:  # the plan changes another quantizer of this tensor
                remedy = self.done(node, "")
            found.append(Entry(node, tensor, share, causes, remedy, layer))
        return found

    def _others(self, layers: set[tuple[str, str]]) -> list[tuple[str, str]]:
        """The node and the tensor of each. Of some, only one name is known."""
        result = self._result
        pairs = dict.fromkeys((each.node, each.tensor) for each in result.culprits)
        pairs |= dict.fromkeys((each.node, each.tensor) for each in result.overrides)
        known = {name for pair in (*layers, *pairs) for name in pair}
        pairs |= dict.fromkeys((each.node, each.tensor) for each in result.weights if each.node not in known)
        known |= {name for pair in pairs for name in pair}
        nodes = [node for change in result.changes for node in change.nodes]
        nodes += [end for path in _paths(result.bisection.values()) for end in (path[-1].first, path[-1].last)]
        nodes += [fault.node for build in result.builds for fault in build.compiler_faults]
        tensors = [operand.tensor for culprit in result.culprits for operand in culprit.operands]
        tensors += [tensor for build in result.builds for tensor in (*build.refused, *build.spread)]
        pairs |= dict.fromkeys((node, "") for node in nodes if node and node not in known)
        pairs |= dict.fromkeys(("", tensor) for tensor in tensors if tensor not in known)
        return [pair for pair in pairs if pair not in layers]


def repeats(culprits: Sequence[schema.Culprit]) -> list[Repeat]:
    """Worst first."""
    alike = defaultdict(list)
    for culprit in culprits:
        # An exporter may just number its tensors, as in onnx::MatMul_1346.
        alike[BLOCK_INDEX.sub("*", culprit.node), re.sub(r"\d+", "", culprit.tensor), culprit.cause].append(culprit)
    found = [Repeat(key[0] if len(group) > 1 else group[0].node, group) for key, group in alike.items()]
    return sorted(found, key=lambda repeat: -repeat.share)


def path_to(result: schema.Result, culprit: schema.Culprit) -> tuple[schema.Window, ...]:
    """The windows that the bisection split, from the whole model down to this culprit."""
    # A cause with no search of its own, such as a shared scale, was found among the activations.
    sources = [culprit.cause] if culprit.cause in result.bisection else ["rounding", "clipping"]
    paths = _paths(tree for source, tree in result.bisection.items() if source in sources)
    alone = (path for path in paths if path[-1].stop - path[-1].start == 1 and path[-1].first == culprit.node)
    return max(alone, key=lambda path: path[-1].error, default=())


def _paths(windows: Iterable[schema.Window]) -> Iterator[tuple[schema.Window, ...]]:
    """To every window, from its root."""
    for window in windows:
        yield (window,)
        yield from ((window, *path) for path in _paths(window.children))


def _remedies_of(override: schema.Override) -> list[str]:
    return override.remedies or [override.remedy]
