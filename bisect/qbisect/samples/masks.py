"""Which input tells a sequence's padding."""

import re
from collections.abc import Mapping

import numpy as np
import onnx

ATTENTION = re.compile(r"(attention|attn|input)_?mask", re.IGNORECASE)


def padding_masks(feed: Mapping[str, np.ndarray]) -> set[str]:
    """The inputs that look like such a mask in this sample: 1 at each token, and 0 at the padding."""
    return {name for name, array in feed.items() if "mask" in name.lower() and _marks_tokens(name, array)}


def masked_inputs(graph: onnx.GraphProto, mask: str) -> tuple[str, ...]:
    """Those that share the name of the mask's length, unlike a decoder's tokens. If none does, it may be any."""
    names = {value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in graph.input}
    length = set(names.pop(mask)[1:]) - {""}
    return tuple([name for name, dims in names.items() if length & set(dims)] or names)


def _marks_tokens(name: str, array: np.ndarray) -> bool:
    if array.ndim != 2 or not np.isin(array, (0, 1)).all():
        return False
    # Other masks may mean the opposite, or something else. Tokens that come first leave no doubt.
    return bool(ATTENTION.search(name) or (array[:, :1].all() and (array[:, 1:] <= array[:, :-1]).all()))
