"""D-Robotics' BPUs: hb_mapper for the RDK X5 and X3, and hb_compile for the S100 and J6."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import onnx

from qbisect.graphs import Topology, attributes
from qbisect.horizon.config import merged
from qbisect.horizon.rewriting import REMAINDER, REWRITTEN_MODEL, SUM, takes_no_int16
from qbisect.targets.protocol import Group, Result
from qbisect.twin import Quantizer, Twin, Weight

NO_INT16_INPUT = ("ConvTranspose", "GlobalAveragePool", "MatMul", "Resize")
NO_INT16_OUTPUT = ("ConvTranspose", "Resize")
MACS_FOR_A_BYTE = 64  # about how many multiplications take as long as moving one byte
CPU_SLOWDOWN = 100
BY_CHANNEL = "Try per_channel: true"


def macs(topology: Topology, node: onnx.NodeProto) -> float:
    outputs = topology.elements(node.output[0]) or 1
    weights = topology.shape(node.input[1]) if node.op_type in ("Conv", "ConvTranspose") else None
    return outputs * math.prod(size or 1 for size in (weights or (1,))[1:])


class HbCompile:
    """An int16 tensor moves twice the bytes, and each Conv that reads it runs twice. The unit is one byte's time."""

    name, file, remedy, sets_ranges = "hb_compile", "quant_config.json", "int16", False
    most_groups: int | None = None

    def groups(self, twin: Twin) -> list[Group]:
        # The compiler gives one type to all tensors that Concat, Reshape and their kin join, whatever their scales.
        groups = []
        for linked in twin.families:
            raised = tuple(q for q in linked if q.grid.bits < 16 and not self._own_refusal(twin, q))
            if raised and not any(self._falls_back(twin, quantizer) for quantizer in linked):
                groups.append(Group(raised, sum(self._cost(twin, quantizer) for quantizer in raised)))
        return groups

    def refusal(self, twin: Twin, quantizer: Quantizer) -> str | None:
        linked = next(group for group in twin.families if quantizer in group)
        return self._own_refusal(twin, quantizer) or next(
            filter(None, (self._falls_back(twin, q) for q in linked)), None
        )

    def weight_cost(self, twin: Twin, weight: Weight) -> float | None:
        return None

    def config(self, result: Result) -> str:
        inputs = {"InputType0": "input0", "InputType1": "input1"}
        nodes = {
            node: {inputs[key]: kind for key, kind in types.items()}
            if types.keys() <= inputs.keys()
            else {"qtype": "int16"}
            for node, types in node_info(result["overrides"]).items()
        }
        return json.dumps({"node_config": nodes}, indent=2) + "\n"

    def how_to_apply(self, path: str) -> str:
        return f"Name {path} as quant_config under calibration_parameters, and build with hb_compile."

    def _own_refusal(self, twin: Twin, quantizer: Quantizer) -> str | None:
        return None

    def _falls_back(self, twin: Twin, quantizer: Quantizer) -> str | None:
        return None

    def _cost(self, twin: Twin, quantizer: Quantizer) -> float:
        readers = [node for node, _ in twin.topology.users(quantizer.slot)]
        moved = (twin.topology.elements(quantizer.slot) or 1) * (1 + len(readers))
        return moved + sum(self._further_macs(twin, node) for node in readers) / MACS_FOR_A_BYTE

    def _further_macs(self, twin: Twin, reader: onnx.NodeProto) -> float:
        return macs(twin.topology, reader)


class HbMapper(HbCompile):
    """The RDK X5. Its rules are what hb_mapper 1.24 was seen to do; builds are measured in case they fall short."""

    name, file = "hb_mapper", "hb_mapper.yaml"

    def __init__(self, rewritable: Collection[str] = ()) -> None:
        self._rewritable = rewritable  # the Convs that a plan may split, or make dense

    def weight_cost(self, twin: Twin, weight: Weight) -> float | None:
        """Its weights stay int8, but a Conv can run twice: with the rounded weights, and with what rounding left."""
        (node, _), *_ = twin.topology.users(weight.slot)
        if node.name not in self._rewritable:
            return None
        return 4 * (twin.topology.elements(node.output[0]) or 1) + 2 * macs(twin.topology, node) / MACS_FOR_A_BYTE

    def config(self, result: Result) -> str:
        return merged(
            result["hb_config"], node_info(result["overrides"], is_rewritten(result)), cpu_nodes(result["overrides"])
        )

    def how_to_apply(self, path: str) -> str:
        return f"hb_mapper makertbin --config {path} --model-type onnx"

    def _own_refusal(self, twin: Twin, quantizer: Quantizer) -> str | None:
        producer = twin.producer(quantizer)
        if producer and producer.op_type in NO_INT16_OUTPUT:
            return f"the X5 has no int16 output for {producer.op_type} ({producer.name}). {BY_CHANNEL}"
        if _is_picture(twin, quantizer):
            return "a picture input has 8 bits"
        if len(quantizer.grid.scales) > 1:
            return "it is quantized by channel, and int16 breaks the weights that were rescaled for that"
        users = [node for node, _ in twin.topology.users(quantizer.slot)]
        if users and all(node.op_type in NO_INT16_INPUT for node in users):
            return f"the X5 has no int16 input for {users[0].op_type} ({users[0].name}). {BY_CHANNEL}"
        return None

    def _falls_back(self, twin: Twin, quantizer: Quantizer) -> str | None:
        """Unlike a refusal, this comes late, and can leave the tensor's other readers with a wrong scale."""
        for node, _ in twin.topology.users(quantizer.slot):
            if takes_no_int16(node) and node.name not in self._rewritable:
                untried = node.op_type == "Conv" and not self._rewritable
                cure = "Run with --remedies int16,weights, which makes that Conv dense" if untried else BY_CHANNEL
                return (
                    f"{node.name} works by channel with a stride, so the compiler sets its input back to int8. {cure}"
                )
        return None

    def _further_macs(self, twin: Twin, reader: onnx.NodeProto) -> float:
        denser = attributes(reader).get("group", 1) if takes_no_int16(reader) else 1
        return (2 * denser - 1) * macs(twin.topology, reader)


class HbMapperCpu(HbMapper):
    """The RDK X3 has no int16. A tensor stays float when the nodes on both its sides run on the CPU."""

    remedy = "cpu"
    most_groups: int | None = 6

    def groups(self, twin: Twin) -> list[Group]:
        groups = []
        for site in twin.sites:
            nodes = {node.name: node for quantizer in site.quantizers for node in neighbours(twin, quantizer)}
            weights = frozenset(weight.slot for weight in twin.weights if weight.node in nodes)
            cost = sum(macs(twin.topology, node) for node in nodes.values()) * CPU_SLOWDOWN / MACS_FOR_A_BYTE
            if site.raisable and nodes and not self.refusal(twin, site.head):
                groups.append(Group(site.quantizers, cost, weights))
        return groups

    def refusal(self, twin: Twin, quantizer: Quantizer) -> str | None:
        if _is_picture(twin, quantizer):
            return "a picture input has 8 bits"
        if any(";" in node.name for node in neighbours(twin, quantizer)):
            return "run_on_cpu cannot name a node with a semicolon in its name"
        return None


def _is_picture(twin: Twin, quantizer: Quantizer) -> bool:
    is_input = twin.topology.origin(quantizer.slot, ("Identity", "Transpose")) not in twin.topology.producers
    return is_input and quantizer.grid.step == 1


def neighbours(twin: Twin, quantizer: Quantizer) -> list[onnx.NodeProto]:
    """The nodes that make and read a quantized tensor."""
    making = twin.topology.producers.get(twin.topology.origin(quantizer.slot, ("Identity", "Relu")))
    return [*([making] if making else []), *(node for node, _ in twin.topology.users(quantizer.slot))]


def is_rewritten(result: Result) -> bool:
    """Whether a result's plan is for a rewritten float model."""
    return REWRITTEN_MODEL in (result["hb_config"] or "")


def node_info(overrides: Sequence[Result], split: bool = False) -> dict[str, dict[str, str]]:
    """No 'ON' key: BPU would drag nodes there that the compiler keeps on the CPU, and CPU is never wanted."""
    info: dict[str, dict[str, str]] = defaultdict(dict)
    for override in (override for override in overrides if override["remedy"] in ("int16", "range")):
        for reader in override["readers"]:
            # InputType2 and higher fail the build, so those nodes get all of their inputs raised.
            info[reader["node"]][f"InputType{reader['input'] if reader['input'] < 2 else ''}"] = "int16"
        if not override["readers"]:
            info[override["node"]]["OutputType"] = "int16"
    for override in (override for override in overrides if split and override["remedy"] == "weights"):
        if override["node"] in info:
            info[override["node"] + REMAINDER].update(info[override["node"]])
        info[override["node"] + SUM]["InputType"] = "int16"
    return dict(info)


def cpu_nodes(overrides: Iterable[Result]) -> list[str]:
    moved = (override for override in overrides if override["remedy"] == "cpu")
    names = (
        name for o in moved for name in (*([o["node"]] if o["computed"] else []), *(r["node"] for r in o["readers"]))
    )
    return list(dict.fromkeys(names))
