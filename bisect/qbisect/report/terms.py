"""The names in a result as the page and the terminal say them. A name that is not listed is shown as it is."""

from collections.abc import Mapping, Sequence

from qbisect import schema
from qbisect.wording import tr


def _named(name: str, known: Mapping[str, str]) -> str:
    return known.get(name, name.replace("_", " "))


def model(name: str) -> str:
    known = {
        "float": tr("float"),
        "plan": tr("plan"),
        "all_int16": tr("all 16-bit"),
        "best": tr("most accurate"),
        "candidate": tr("other plan"),
        "goal": tr("goal"),
    }
    return _named(name, known)


def basis(name: str) -> str:
    known = {
        "simulated": tr("Simulated."),
        "onnxruntime": tr("Measured on ONNX Runtime."),
        "compiled": tr("Measured on the compiled model."),
    }
    return _named(name, known)


def cause(name: str) -> str:
    known = {
        "rounding": tr("rounding"),
        "shared_scale": tr("shared scale"),
        "clipping": tr("clipping"),
        "weights": tr("weights"),
        "compiler": tr("compiler"),
        "mask": tr("huge mask value"),
        "bad_range": tr("wrong range"),
        "bias_overflow": tr("bias overflow"),
        "dynamic_range": tr("too wide a range"),
        "fusion": tr("operator fusion"),
        "saturation": tr("saturation"),
    }
    return _named(name, known)


def source(name: str) -> str:
    """What was quantized in a search. It is no cause: a search of the steps also finds a shared scale."""
    known = {"rounding": tr("steps of activations"), "clipping": tr("ranges of activations")}
    return known.get(name) or cause(name)


def remedy(name: str) -> str:
    known = {
        "float": tr("kept in float"),
        "range": tr("new range"),
        "weights": tr("16-bit weights"),
        "cpu": tr("run on the CPU"),
        "mask": tr("smaller mask value"),
        "bias": tr("repaired bias"),
        "unfuse": tr("not fused"),
        "static": tr("static int8"),
        "dynamic": tr("dynamic int8"),
        "smooth": tr("smoothed"),
        "unsigned": tr("uint8 weights"),
        "one_token": tr("one token only"),
        "least_error": tr("range of least error"),
        "asymmetric": tr("asymmetric range"),
        "equalise": tr("equalised channels"),
        "gates": tr("split gate"),
        "dips": tr("Relu and dip"),
        "refit": tr("refitted weights"),
        "rounding": tr("GPTQ rounding"),
        "bias_correction": tr("bias correction"),
        "settings": tr("other calibration settings"),
    }
    return _named(name, known)


def cost(dialect: str) -> str:
    """A model without fixed ranges has no 16-bit form."""
    return tr("cost (all float is 1)") if dialect in ("dynamic", "float16") else tr("cost (all 16-bit is 1)")


def drop(task: str) -> str:
    known = {"classifier": "top-1", "detector": "mAP", "segmenter": "mIoU"}
    return tr("drop in {measure}", measure=known[task]) if task in known else tr("drop in accuracy")


def score(metric: str) -> str:
    known = {
        "auto": "SQNR",
        "sqnr": "SQNR",
        "cosine": tr("cosine"),
        "top1": tr("same top-1"),
        "detections": tr("F1 against float"),
        "map": tr("mAP against float"),
        "mask": tr("IoU against float"),
    }
    return known.get(metric) or tr("{metric} score", metric=metric)


def true_score(metric: str) -> str:
    return {"top1": tr("true top-1"), "map": tr("true mAP")}.get(metric) or tr("your score")


def metric(name: str) -> str:
    """What a score means."""
    known = {
        "auto": tr("The score is the signal-to-noise ratio (SQNR) of the worst part of the outputs."),
        "sqnr": tr("The score is the signal-to-noise ratio (SQNR) of the outputs. Each 6 dB halves the error."),
        "cosine": tr("The score is the cosine similarity with the float model's outputs. 1 is the best."),
        "top1": tr("The score is how often the best class is the same as in float. 1 is the best."),
        "detections": tr("The score is how well the boxes match the float model's (F1). 1 is the best."),
        "embedding": tr("The score is how close the embeddings are to the float model's. 1 is the best."),
        "mask": tr("The score is how well the mask overlaps the float model's (IoU). 1 is the best."),
    }
    return known.get(name, tr("The score compares the outputs with the float model's."))


def build_speed(builds: Sequence[schema.Build]) -> str:
    source = tr("Latency is an estimate from the compiler: no board was timed.")
    levels = [*dict.fromkeys(build.optimize_level for build in builds if build.latency_us and build.optimize_level)]
    if len(levels) > 1:
        return f"{source} {tr('Builds at different levels do not compare: {levels}.', levels=', '.join(levels))}"
    return f"{source} {tr('The optimize_level is {level}.', level=levels[0])}" if levels else source
