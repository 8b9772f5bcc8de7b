"""Shares and durations, as users type them."""

import re
import unicodedata
from datetime import timedelta

NUMBER = r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)"
SECONDS = {"h": 3600, "m": 60, "s": 1}


def parse_share(value: object) -> float:
    typed = re.fullmatch(rf"{NUMBER} *(%?)", _plain(value))
    if not typed:
        raise ValueError("Give a share such as 1% or 0.01")
    number, percent = float(typed[1]), typed[2]
    if not percent and 1 <= number < 100:
        raise ValueError(f"If you mean {number:g} percent, write {number:g}% or {number / 100:g}")
    share = number / 100 if percent else number
    if not 0 < share < 1:
        raise ValueError("Give a share above 0% and below 100%, such as 1%")
    return share


def parse_duration(value: object) -> timedelta:
    """A bare number is seconds."""
    text = _plain(value.total_seconds() if isinstance(value, timedelta) else value)
    part = rf"{NUMBER} *(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?|$) *"
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    seconds = sum(float(number) * SECONDS[unit[:1] or "s"] for number, unit in parts)
    if not 0 < seconds < timedelta.max.days or (len(parts) > 1 and not parts[-1][1]):
        raise ValueError("Give a time such as 90s, 10m or 1h30m")
    return timedelta(seconds=seconds)


def _plain(value: object) -> str:
    """A Chinese keyboard types wide digits and signs."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower()
