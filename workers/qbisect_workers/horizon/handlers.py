"""Runs integer models. The toolchain's own Python executes this source: it imports no qbisect, and keeps to 3.8."""

from __future__ import annotations

from typing import Any

import numpy as np

SESSIONS: dict[int, Any] = {}


def open_session(arrays: dict[str, np.ndarray], session: int, closed: list[int]) -> dict[str, np.ndarray]:
    import onnx
    from horizon_nn.api import ORTExecutor

    for number in closed:
        SESSIONS.pop(number, None)
    SESSIONS[session] = ORTExecutor(onnx.load_from_string(arrays["model"].tobytes())).create_session()
    return {}


def run_session(arrays: dict[str, np.ndarray], session: int) -> dict[str, np.ndarray]:
    return SESSIONS[session].inference(arrays)
