"""Builds and runs a model on the HTP. The toolchain's own Python executes this source: it imports no qbisect."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "mixed.onnx"
SESSIONS: list[Any] = []


def build(_: dict[str, np.ndarray], options: dict[str, str]) -> dict[str, np.ndarray]:
    """Gives the type and the name of each node that is left to the CPU."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # a prefix may not pass it on
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings.add_provider_for_devices(
        [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME],
        {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0", **options},
    )
    SESSIONS.append(session := ort.InferenceSession(Path(MODEL).read_bytes(), settings, enable_fallback=0))
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != qnn.EP_NAME)
    return {"on_cpu": np.array([(node.op_type, node.name) for part in parts for node in part.get_nodes()], str)}


def run(sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    (session,) = SESSIONS
    outputs = session.run(None, {value.name: sample[value.name] for value in session.get_inputs()})
    return {value.name: outputs[at] for at, value in enumerate(session.get_outputs())}
