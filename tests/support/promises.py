"""What a quantized model promises, and what a default session gives."""

import numpy as np
import onnxruntime as ort

from qbisect_workers.runtimes.simulator import Simulator


def in_default_session(pair, model, feeds):
    shown, (name,) = pair.measurable(model)
    session = ort.InferenceSession(shown.SerializeToString())
    return np.stack([session.run([name], feed)[0] for feed in feeds])


def simulated(quant, edits, feeds):
    simulator = Simulator(quant.graph, quant.swaps)
    return np.stack([simulator.run(simulator.place(edits), simulator.float_pass(feed))[0] for feed in feeds])
