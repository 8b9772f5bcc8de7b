"""Limits on input, checked before the input is read. docs/inputs.md states them."""

from qbisect.errors import InputError

MODEL_BYTES = 2000 * 2**20  # a model travels as one protobuf message, and those end at 2 GiB
MODEL_NODES = 100_000
SAMPLE_BYTES = 1024 * 2**20
SAMPLE_COUNT = 100_000
CONFIG_BYTES = 2**20


def check_size(path: object, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise InputError(f"{path}: {size / 2**20:,.1f} MiB is past the limit of {limit // 2**20:,} MiB. {remedy}")
