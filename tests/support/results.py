"""Results as plain values, with only the keys that every release wrote."""

from qbisect.schema import Result

FILES = {"ort": ["ort_overrides.json", "mixed.onnx"], "hb_mapper": ["hb_mapper.yaml"]}
GRID = {"bits": 8, "signed": True, "symmetric": True, "axis": None, "range": [-4, 4], "scales": [1], "zero_points": [0]}
SIZE = {"quantizers": 1, "of": 4, "constants": 0, "weights": 0, "cost": 0.25}
POINT = SIZE | {"basis": "simulated", "samples": "search"}


def layer(node, **rest):
    seen = {"local_db": 45.0, "accumulated_db": 30.0, "share": None, "window_share": 0.02, "raised": False}
    return {"node": node, "tensor": f"{node}_out", "op": "Conv", "constant": False} | GRID | seen | rest


def override(node, remedy="int16"):
    return {"node": node, "tensor": f"{node}_out", "remedy": remedy, "readers": []} | GRID


def culprit(node, share=0.9, cause="rounding", **rest):
    told = {"node": node, "tensor": f"{node}_out", "share": share, "cause": cause, "remedy": "Its steps are coarse."}
    seen = {"bits": 8, "range": [-4, 4], "histogram": {"low": -4, "high": 4, "counts": [1, 900, 0, 50]}}
    return told | seen | {"basis": "simulated", "in_plan": True, "operands": [], "warnings": []} | rest


def built(model, latency_us, value, **rest):
    speed = {"latency_us": latency_us, "fps": latency_us and 1e6 / latency_us, "ddr_bytes": 2e6, "bpu_subgraphs": 1}
    known = {"model": model, "value": value, "quantizers": 2, "basis": "compiled", "samples": "search"}
    remarks = {"objection": None, "refused": [], "spread": [], "compiler_faults": [], "optimize_level": "O1"}
    return known | speed | remarks | rest


def window(start, stop, fault):
    """A tree that was halved down to one faulty group."""
    loud, middle = start <= fault < stop, (start + stop) // 2
    halves = [window(start, middle, fault), window(middle, stop, fault)] if loud and stop - start > 1 else []
    ends = {"start": start, "stop": stop, "first": f"conv_{start}", "last": f"conv_{stop - 1}"}
    return ends | {"error": 0.9 if loud else 0.001, "children": halves}


def values(verdict="fixed", target="ort", **rest):
    """Of a model of four layers, whose third is at fault. For hb_mapper it was compiled."""
    planned, compiled = verdict in ("fixed", "out_of_reach"), target == "hb_mapper"
    basis = "compiled" if compiled else "onnxruntime"
    scores = {"int8": 12.5, "plan": 31.0, "all_int16": 35.0} if planned else {"int8": 12.5}
    times = {"float": 4000, "int8": 2000, "plan": 2500, "all_int16": 8000}
    result = {
        "format_version": 1,
        "verdict": verdict,
        "summary": "The plan takes the sqnr score from 12.5 dB to 31.0 dB." if planned else "The score is 12.5 dB.",
        "advice": [] if verdict == "fixed" else ["Look at the input."],
        "notes": [],
        "models": {"float": "float.onnx", "quantized": "int8.onnx", "dialect": "qdq"},
        "alignment": {"activations": 4, "activations_found": 4, "weights": 4, "weights_found": 4},
        "target": target,
        "metric": {"name": "sqnr", "unit": "dB", "goal": 30.0, "recover": None},
        "verified": True,
        "scores": [
            {"model": m, "value": v, "interval": [v - 1, v + 1], "basis": basis, "samples": samples, "count": 8}
            for samples in ("holdout", "search")
            for m, v in scores.items()
        ],
        "speed": [] if compiled else [{"model": m, "latency_us": times[m]} for m in ["float", *scores][:3]],
        "builds": [built(model, times[model], value) for model, value in scores.items() if compiled],
        "hb_config": "model_parameters: {}\n" if compiled else None,
        "parts": [{"part": "scores", "int8_db": 12.5, "plan_db": scores.get("plan")}],
        "layers": [layer(f"conv_{index}") for index in range(4)],
        "worst_samples": [{"sample": "cat.jpg", "basis": basis, "int8": 9.0, "plan": scores.get("plan")}],
        "work": {"probes": 9, "inferences": 90, "reused": 0, "workers": 1, "nodes": {}, "batches": []},
        "files": [*FILES[target], "report.html"],
        "plan": SIZE,
    }
    result |= {"gap_closed": None, "budget": None, "culprits": [], "overrides": [], "frontier": [], "bisection": {}}
    if planned:
        result["layers"][2] |= {"share": 0.9, "raised": True, "local_db": 13.0}
        result |= {
            "gap_closed": {"value": 0.82, "interval": [0.7, 0.9], "basis": basis, "samples": "holdout"},
            "budget": {"shares": {"rounding": 0.9, "weights": 0.1}, "top_three_share": 0.9, "spread": "concentrated"},
            "culprits": [culprit("conv_2")],
            "overrides": [override("conv_2")],
            "frontier": [POINT | {"cost": 0, "value": 12.5, "chosen": False}, POINT | {"value": 31.0, "chosen": True}],
            "bisection": {"rounding": window(0, 4, fault=2)},
        }
    return result | rest


def result(verdict="fixed", target="ort", **rest):
    return Result.model_validate(values(verdict, target, **rest))
