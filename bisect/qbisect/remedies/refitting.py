"""The remedies that make a new model. They cost no int16, and a plan with any of them ships changed weights."""

from qbisect.remedies.protocol import Remedy
from qbisect.wording import tr


class Refitting(Remedy):
    """The planner of these is plan/ladder.py, as each works on what the one before it made."""

    changes_weights = True


class Gates(Refitting):
    name, cures = "gates", ("rounding",)

    def done(self) -> str:
        return tr(
            "The plan computes this activation's gate with a copy of its Conv, so that its channels can be scaled."
        )


class Equalise(Refitting):
    name, cures = "equalise", ("rounding",)

    def done(self) -> str:
        return tr("The plan scales its channels to similar ranges, and the next layer scales them back.")


class LeastError(Refitting):
    name, cures = "least_error", ("rounding", "clipping")

    def done(self) -> str:
        return tr("The plan gives it the range with the least error on the samples.")


class Refit(Refitting):
    name, cures = "refit", ("weights",)

    def done(self) -> str:
        return tr("The plan fits these weights again, so that they make up for the error in their quantized input.")


class Rounding(Refitting):
    name, cures = "rounding", ("weights",)

    def done(self) -> str:
        return tr("The plan rounds these weights so that their errors cancel.")


class BiasCorrection(Refitting):
    name, cures = "bias_correction", ("weights",)

    def done(self) -> str:
        return tr("The plan shifts this layer's bias against its mean error.")


REFITTING = (Gates(), Equalise(), LeastError(), Refit(), Rounding(), BiasCorrection())
