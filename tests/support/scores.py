"""Reading results, and scoring model files."""

import numpy as np
import onnx
import onnxruntime

from qbisect.metrics.scoring import decibels
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.runtimes.simulator import Simulator


def outputs_of(path, feeds):
    session = OrtSession(onnx.load(path))
    return np.stack([next(iter(session.run(feed).values())) for feed in feeds])


def sqnr_db(reference, other):
    return decibels(np.square(reference).sum(), np.square(reference - other).sum())


def run_and_simulate(quants, quant):
    """The outputs of both files, and of the quantized model without and with its edits."""
    simulator = Simulator(quant.graph, quant.swaps)
    exact, real = (outputs_of(path, quants.feeds) for path in (quants.float_model, quants.quantized_model))
    plain, edited = (
        np.stack([simulator.run(simulator.place(edits), simulator.float_pass(feed))[0] for feed in quants.feeds])
        for edits in ((), quant.edits())
    )
    return exact, real, plain, edited


def culprits(result, count=1):
    return {(culprit["node"], culprit["cause"]) for culprit in result["culprits"][:count]}


def held_out(result, model):
    return next(s["value"] for s in result["scores"] if (s["model"], s["samples"]) == (model, "holdout"))


def as_run(path, feeds):
    """The first output in a default session, with none of the product's code."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.stack([session.run(None, feed)[0] for feed in feeds])


def shipped_db(quants, feeds=None):
    """The SQNR of the run's mixed.onnx, by default on the samples that the run held out."""
    feeds = feeds or quants.feeds[3::4]
    return sqnr_db(as_run(quants.float_model, feeds), as_run(quants.options()["output"] / "mixed.onnx", feeds))
