"""Where rknn-toolkit2 is, and a model on its simulator."""

from types import ModuleType
from typing import ClassVar

from qbisect_workers.rknn import handlers as toolkit
from qbisect_workers.runtimes.toolchains import ExternalToolchain
from qbisect_workers.tasks.emulated import Emulated


class RknnToolchain(ExternalToolchain):
    resource, module, packages = "rknn", "rknn", ("rknn",)
    marker = "lib/python*/*-packages/rknn/api"
    memory_bytes = 2 * 2**30  # up to three builds are open, each with its own torch


class OnRknn(Emulated):
    resource = RknnToolchain.resource
    toolchain = RknnToolchain
    handlers: ClassVar[ModuleType] = toolkit
