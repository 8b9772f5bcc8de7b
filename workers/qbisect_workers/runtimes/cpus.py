"""The kind of CPU. Kernels are picked by its instructions, and they round and saturate differently."""

import platform
import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

TIMING = "timing"  # the `resource` of a task whose result is a time
VECTOR_FLAGS = re.compile(r"avx|fma|f16c|amx|asimd|sve|sme|i8mm|bf16")


@cache
def cpu_kinds() -> dict[str | None, str]:
    """Under None, all that computed values depend on. Times also depend on the CPU's model."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = sorted(filter(VECTOR_FLAGS.match, fields.get("flags", fields.get("Features", "")).split()))
    instructions = [platform.machine(), fields.get("vendor_id", ""), *(flags or [platform.processor()])]
    kind = " ".join([*instructions, version("numpy"), version("onnxruntime")])
    return {None: kind, TIMING: f"{kind} {fields.get('model name', fields.get('CPU part', ''))}"}


def kinds_with(resources: Iterable[str]) -> dict[str | None, str]:
    """Of this machine, if it has these toolchains."""
    return cpu_kinds() | dict.fromkeys(resources, cpu_kinds()[None])
