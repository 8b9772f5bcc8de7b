"""Where onnxruntime-qnn is, and a model on its emulator."""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from qbisect_workers.qnn import handlers as htp
from qbisect_workers.runtimes.toolchains import ExternalToolchain
from qbisect_workers.tasks.emulated import Emulated


class QnnToolchain(ExternalToolchain):
    resource, module, packages = "qnn", "onnxruntime_qnn", ("onnxruntime",)
    marker = "lib/python*/*-packages/onnxruntime_qnn"

    @property
    def folder(self) -> Path | None:
        """The extra `qbisect[qnn]` puts it into our own environment, which `uv run` may spread over several folders."""
        return super().folder or (Path(sys.prefix) if find_spec(self.module) and not self.prefix else None)


class OnHtp(Emulated):
    resource = QnnToolchain.resource
    toolchain = QnnToolchain
    handlers: ClassVar[ModuleType] = htp
