"""Store the results of real compilers on a tiny model, so that the report's tests need no toolchain.

    make_reports.py HB_MAPPER_TOOLCHAIN RKNN_TOOLCHAIN [NAME ...]

The run for Qualcomm needs the extra qbisect[qnn].
"""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import qbisect

FIXTURES = Path(__file__).resolve().parents[1] / "tests/fixtures"


def jobs(hb_mapper: str, rknn: str) -> dict[str, dict[str, Any]]:
    x5 = {"hb_config": "model.yaml", "toolchain": hb_mapper}
    from_float = {"float_model": "tiny.onnx", "samples": "cal_x", "remedies": "int16"}
    return {
        "x5_int16": x5 | {"remedies": "int16,weights", "max_latency": "3x", "max_drop": "5%"},
        "x5_no_int16": x5 | {"remedies": "equalise,least_error,rounding"},
        "rknn": from_float | {"target": "rknn", "toolchain": rknn},
        "qnn": from_float | {"target": "qnn"},
    }


def main(hb_mapper: str, rknn: str, *names: str) -> None:
    (FIXTURES / "reports").mkdir(exist_ok=True)
    for name, options in jobs(hb_mapper, rknn).items():
        if names and name not in names:
            continue
        with TemporaryDirectory() as folder, chdir(shutil.copytree(FIXTURES / "uneven", Path(folder) / "uneven")):
            result = qbisect.run(**options, builds=6, workers=1, output="out")
            text = json.dumps(result, separators=(",", ":")).replace(folder, "")
        (FIXTURES / f"reports/{name}.json").write_text(f"{text}\n")
        print(name, result["summary"])


if __name__ == "__main__":
    main(*sys.argv[1:])
