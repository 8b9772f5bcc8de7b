"""D-Robotics' chips, as data. Those of hb_mapper are what its release 1.24 was seen to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    has_int16: bool = True  # without it, a tensor stays float when the nodes on both its sides run on the CPU
    no_int16_input: tuple[str, ...] = ()
    no_int16_output: tuple[str, ...] = ()
    images_are_int8: bool = False
    int16_by_channel: bool = True  # whether int16 works on an activation with a scale for each channel
    int16_into_strided_groups: bool = True  # or such a Conv has its input set back to int8, after calibration
    sum_bytes: int = 0  # moved for each output of a Conv that reads int16


X3 = Chip("X3", has_int16=False, images_are_int8=True)
X5 = Chip(
    "X5",
    no_int16_input=("ConvTranspose", "GlobalAveragePool", "MatMul", "Resize"),
    no_int16_output=("ConvTranspose", "Resize"),
    images_are_int8=True,
    int16_by_channel=False,
    int16_into_strided_groups=False,
    sum_bytes=8,  # it runs once for each byte of its input, and int32 sums are stored and loaded in between
)
S100 = Chip("S100")

BY_MARCH = {"bernoulli2": X3, "bayes-e": X5}
