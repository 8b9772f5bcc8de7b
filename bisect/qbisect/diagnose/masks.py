"""Attention masks: a huge negative constant, added before a Softmax, sets the range of each tensor on its way."""

from collections.abc import Iterator

import numpy as np
import onnx

from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.graphs import MOVING_OPS, Topology, data_inputs
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Span
from qbisect_workers.tasks.surveys import Glimpses

DEPTH = 16.0  # a logit so far under the others gets a weight of 1e-7
HUGE = 64.0  # as a logit
GAP = 8.0  # between the masked values and the others, as a ratio
HEADROOM = 1.25
LOWEST = float(np.finfo(np.float32).min)  # stands for minus infinity
JOINS = ("Add", "Sum", "Max", "Min")


def masked_spans(evaluator: Evaluator) -> dict[str, Span]:
    """For each tensor that holds masked logits or a mask, a range that holds the logits and cuts the masked values."""
    quant = evaluator.quant
    softmaxes = [node for node in quant.graph.graph.node if node.op_type in ("Softmax", "Exp")]
    paths = [dict(_upstream(quant, node.input[0])) for node in softmaxes]
    gains = {tensor_id: gain for path in paths for tensor_id, gain in path.items()}
    seen = evaluator.extremes(gains, evaluator.samples.search)
    # In logits. Calibration may have met a masked value where the samples have none, or the other way round.
    lows = {
        tensor_id: max(
            float(np.nanmin(np.multiply([*seen[tensor_id], *quant.by_id[tensor_id].qparams.bounds], gain))), LOWEST
        )
        for tensor_id, gain in gains.items()
    }
    suspects = tuple(tensor_id for tensor_id, low in lows.items() if low < -HUGE)
    glimpses = evaluator.executor.perform(
        [Glimpses(evaluator.subject, s, suspects) for s in evaluator.few(1) if suspects]
    )
    logits = {}
    for tensor_id in suspects:
        values = np.concatenate([glimpse.get(tensor_id, ()) for glimpse in glimpses], dtype=float) * gains[tensor_id]
        kept = values[values > lows[tensor_id] / 2]
        low, high = kept.min(initial=0), max(*np.multiply(seen[tensor_id], gains[tensor_id]), 0)
        if max(-low, high) * GAP < -lows[tensor_id]:
            logits[tensor_id] = low * HEADROOM, high * HEADROOM
    spans: dict[str, Span] = {}
    for path in paths:
        masked = [tensor_id for tensor_id in path if tensor_id in logits]
        widest = max((np.ptp(logits[tensor_id]) for tensor_id in masked), default=0)
        for tensor_id in masked:
            # A mask that holds no logits must outweigh those that it is added to.
            ends = logits[tensor_id][1] - widest - DEPTH, logits[tensor_id][1]
            both = [*np.divide(ends, gains[tensor_id]).tolist(), *spans.get(tensor_id, ())]
            spans[tensor_id] = min(both), max(both)
    return spans


def _upstream(quant: QuantModel, logits: str) -> Iterator[tuple[str, float]]:
    """The tensor ids whose values are a term of these logits, each with the factor that it gets on the way."""
    topology, pending = quant.topology, [(logits, 1.0)]
    for name, gain in pending:
        if name in quant.by_id and len(quant.by_id[name].qparams.scales) == 1:
            yield name, gain
        node = topology.producers.get(name)
        if node is None:
            continue
        steps = []
        if node.op_type in MOVING_OPS or node.op_type == "Cast":
            steps = [(source, gain) for source in data_inputs(node)]
        elif node.op_type in (*JOINS, "Where"):
            steps = [(source, gain) for source in node.input[node.op_type == "Where" :]]
        elif node.op_type == "Sub":
            steps = [(node.input[0], gain), (node.input[1], -gain)]
        elif node.op_type in ("Mul", "Div"):
            sources, factor = _scaled(topology, node)
            # Before the huge constant itself, the mask is still 0 and 1.
            steps = [(source, gain * factor) for source in sources if 1 / HUGE < abs(gain * factor) < HUGE]
        pending += [step for step in steps if all(step[0] != known for known, _ in pending)]


def _scaled(topology: Topology, node: onnx.NodeProto) -> tuple[list[str], float]:
    """The input that a Mul or a Div scales by one number, and the factor."""
    for index in (1, 0) if node.op_type == "Mul" else (1,):
        origin = topology.origin(node.input[index])
        if origin in topology.constants and topology.elements(origin) == 1 and (value := topology.array(origin).item()):
            return [node.input[1 - index]], value if node.op_type == "Mul" else 1 / value
    return [], 1.0
