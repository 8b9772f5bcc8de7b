"""hb_mapper's settings for calibration."""

import json
import re

from qbisect.backends.horizon.build import Build
from qbisect.backends.horizon.config import CALIBRATION, HbConfig, split_items
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe, Step

Setting = str | float | bool | None  # None removes one
Settings = dict[str, Setting]
PERCENTILE = 0.99995
METHODS: tuple[Settings, ...] = (
    {"calibration_type": "max", "max_percentile": None},
    {"calibration_type": "max", "max_percentile": PERCENTILE},
    {"calibration_type": "kl", "max_percentile": None},
)


def with_settings(settings: Settings) -> Recipe:
    return Recipe.of(steps=[Step("calibration", json.dumps(settings, sort_keys=True))])


def settings_of(quant: QuantModel) -> Settings:
    """Those that a model was calibrated with, if they are not the user's."""
    return next(map(json.loads, quant.applied.choices("calibration")), {})


def as_chosen(build: Build) -> Settings:
    """The settings that `calibration_type: default` chose, by the log, so that a new build does not search again."""
    config = build.config
    if not (config and config.get(CALIBRATION, "calibration_type", "default") == "default"):
        return {}
    found = re.findall(r"Select (kl|max)(?:-percentile)?:?(\S*) method", build.log_text)
    if not found:
        return {}
    method, given = found[-1][0], dict(each.partition("=")[::2] for each in found[-1][1].split(","))
    return {
        "calibration_type": method,
        "max_percentile": float(given["percentile"]) if "percentile" in given else None,
        "per_channel": "per_channel" in given or None,
        "optimization": _joined(config.get(CALIBRATION, "optimization"), *({"asymmetric"} & given.keys())),
    }


def in_force(config: HbConfig, chosen: Settings) -> Settings:
    keys = ("calibration_type", "max_percentile", "per_channel", "optimization")
    return {key: config.get(CALIBRATION, key) for key in keys} | chosen


def other_methods(settings: Settings) -> list[Settings]:
    return [settings | method for method in METHODS if settings | method != settings]


def finer_ranges(settings: Settings) -> list[Settings]:
    asymmetric = {"optimization": _joined(settings["optimization"], "asymmetric")}
    return [other for more in ({"per_channel": True}, asymmetric) if (other := settings | more) != settings]


def bias_corrected(settings: Settings) -> list[Settings]:
    other = settings | {"optimization": _joined(settings["optimization"], "bias_correction")}
    return [other] * (other != settings)


def all_int16(settings: Settings) -> Settings:
    return settings | {"optimization": _joined(settings["optimization"], "set_all_nodes_int16")}


def _joined(optimization: Setting, *more: str) -> str | None:
    return ";".join(dict.fromkeys([*split_items(optimization), *more])) or None
