"""The error before a final Softmax, read back from its probabilities.

Behind the Softmax, an error shows only where two classes are on the verge, and it cannot grow past one tipped class.
So it is mostly luck there, and errors do not add up. Before the Softmax they do, and every value shows them.
"""

import numpy as np

from qbisect_workers.tasks.probes import Outputs

LEAST = np.float32(1e-30)  # of a probability
EXACT = 1e-3  # how near to 1 their sum is


def logit_noise(reference: Outputs, outputs: Outputs) -> float:
    """The power of the logits' error. NaN unless each output is a Softmax's, and was not rounded since."""
    noise = 0.0
    for expected, output in zip(reference, outputs, strict=True):
        axis = _class_axis(expected)
        if axis is None or (expected[output <= 0] > LEAST).any():
            return np.nan
        errors = np.log(np.maximum(output, LEAST) / np.maximum(expected, LEAST))
        noise += float(errors.var(axis=axis).sum()) * errors.shape[axis]  # the same shift for all classes is no error
    return noise


def _class_axis(values: np.ndarray) -> int | None:
    if values.dtype.kind != "f" or not values.size or values.min() < 0:
        return None
    axes = (axis for axis in reversed(range(values.ndim)) if values.shape[axis] > 1)
    return next((axis for axis in axes if np.abs(values.sum(axis=axis) - 1).max() < EXACT), None)
