"""What the user must say because the files do not."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, InstanceOf, field_validator

from qbisect.job.functions import UserFunction

RAW_DTYPES = ("float32", "float16", "float64", "uint8", "int8", "uint16", "int16", "int32", "int64", "bool")
# Options, of this class or of the job, whose values are our own words and so may come in any letter case.
WORDS = (
    *("raw_dtype", "layout", "resize", "size", "color"),
    *("metric", "output_layout", "remedies", "target", "chip", "lang", "max_latency"),
)


class SampleOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    labels: Path | None = Field(
        None, description="True labels: a folder for each class, a list, COCO JSON or a folder of YOLO text files."
    )
    preprocess: InstanceOf[UserFunction] | None = Field(
        None, description="function(path) turns one sample file, of any kind, into an array or a dict of arrays."
    )
    raw_dtype: str | None = Field(None, description="Element type of raw sample files, such as float32 or uint8.")
    layout: Literal["nchw", "nhwc"] | None = Field(
        None, description="Axis order of 4-D samples, if not the model's: nchw or nhwc."
    )
    resize: Literal["stretch", "letterbox"] | None = Field(
        None, description="How images get the model's size: stretch or letterbox."
    )
    size: str | None = Field(None, description="WxH of images or raw files, where the model's size is dynamic.")
    color: Literal["rgb", "bgr", "gray"] | None = Field(None, description="The model's colour order: rgb, bgr or gray.")
    mean: tuple[FiniteFloat, ...] | None = Field(
        None, description="Subtracted from pixels: one number, or one for each channel."
    )
    scale: tuple[FiniteFloat, ...] | None = Field(None, description="input = (pixel - mean) * scale, such as 1/255.")
    std: tuple[FiniteFloat, ...] | None = Field(None, description="Or: input = (pixel - mean) / std.")

    @field_validator(*WORDS, mode="before", check_fields=False)
    @classmethod
    def _in_lower_case(cls, value: object) -> object:
        if isinstance(value, list | tuple | set | frozenset):
            return [cls._in_lower_case(item) for item in value]
        return value.strip().lower() if isinstance(value, str) and ":" not in value else value  # not module:function

    @field_validator("raw_dtype")
    @classmethod
    def _known_dtype(cls, value: str | None) -> str | None:
        if value is not None and value not in RAW_DTYPES:
            raise ValueError(f"give one of {', '.join(RAW_DTYPES)}")
        return value

    @field_validator("size")
    @classmethod
    def _width_by_height(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[1-9][0-9]*x[1-9][0-9]*", value):
            raise ValueError("give width and height, such as 640x480")
        return value

    @field_validator("mean", "scale", "std", mode="before")
    @classmethod
    def _numbers(cls, value: object) -> tuple[float, ...] | None:
        if value is None:
            return None
        items = re.sub(r"[][(),]", " ", _spelt(value)).split()
        try:
            return tuple(_quotient(item) for item in items or [""])
        except (ValueError, ArithmeticError):
            raise ValueError("give one number or one a channel, such as 1/255 or 123.7,116.3,103.5") from None

    def shape_for(self, shape: tuple[int | None, ...], layout: str) -> dict[str, int | None]:
        """A 4-D shape by axis letter, with --size in place of a dynamic width and height."""
        axes = dict(zip(layout, shape, strict=True))
        if self.size:
            width, height = map(int, self.size.split("x"))
            axes |= {"w": axes["w"] or width, "h": axes["h"] or height}
        return axes


def _spelt(value: Any) -> str:
    """Numbers in lists or arrays, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return " ".join(map(_spelt, value)) if isinstance(value, list | tuple) else str(value)


def _quotient(text: str) -> float:
    top, slash, bottom = text.partition("/")
    return float(top) / float(bottom) if slash else float(top)
