"""The runtimes that execute a subgraph: the protocol, and onnxruntime."""

import ctypes
import platform
from collections.abc import Mapping
from functools import cache
from typing import Protocol

import numpy as np
import onnx
import onnxruntime as ort

from qbisect_workers.graph import weights
from qbisect_workers.runtimes.stopping import check_stop

Arrays = dict[str, np.ndarray]


class Session(Protocol):
    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        """The outputs by name. `feeds` may hold more than the model takes."""


class ModelError(Exception):
    """A runtime refused a model or a sample. Trying again will not help."""


@cache
def _share_one_arena() -> None:
    # Hundreds of sessions are open at once; each with its own arena would keep its own peak.
    cpu = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg(0, -1, -1, -1))


def default_options() -> ort.SessionOptions:
    """A session as users open it, with all its fusions."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return options


def session_options() -> ort.SessionOptions:
    _share_one_arena()
    options = default_options()
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Run Q/DQ as written. Otherwise float weights get quantized, pairs merged, and fused kernels saturate.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    return options


def return_free_memory() -> None:
    """To the system. The arena and the C library both keep what was freed, and the arena shrinks only after a run."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 13]> g (float x) => (float y) {y = Neg(x)}')
    session = ort.InferenceSession(model.SerializeToString(), session_options(), ["CPUExecutionProvider"])
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.run(None, {"x": np.zeros((), np.float32)}, options)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class OrtSession:
    def __init__(self, model: onnx.ModelProto, options: ort.SessionOptions | None = None) -> None:
        content, as_written, options = model.SerializeToString(), options is None, options or session_options()
        if weights.keys_in(content):
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(weights.folder())
            )
            if as_written:  # packed weights would be a copy for this session alone
                options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            self._session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exception classes share no base of their own
            raise ModelError(str(error)) from None
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        check_stop()
        try:
            outputs = self._session.run(None, {name: feeds[name] for name in self._inputs})
        except Exception as error:
            raise ModelError(str(error)) from None
        return dict(zip(self._outputs, outputs, strict=True))
