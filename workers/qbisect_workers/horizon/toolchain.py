"""The D-Robotics toolchain: finding it, and running its compiler."""

from collections.abc import Mapping
from pathlib import Path

from qbisect_workers.runtimes.toolchains import ExternalToolchain

RESOURCE = "hb_mapper"
BUILD_CONFIG, BUILD_LOG, BUILD_OUTPUT = "model.yaml", "build.log", "model_output"
BUILD_RESULTS = ("*_calibrated_model.onnx", "*_quantized_model.onnx", "*_subgraph_*.json", "*.bin")
OTHER_RESULTS = ("*_float_model.onnx",)


class Toolchain(ExternalToolchain):
    resource, marker, module = RESOURCE, "bin/hb_mapper", "horizon_nn"
    packages = ("dg_nn", "dgdk", "hbdk", "hmct", "horizon", "rdk")

    @property
    def program(self) -> Path:
        assert self.folder
        return (self.folder / self.marker).resolve()

    def python(self, folder: Path) -> str:
        """In the vendor's image hb_mapper is in /usr/local/bin, and only its first line says where its Python is."""
        if (beside := self.program.with_name("python3")).exists():
            return str(beside)
        return self.program.read_text(errors="replace").partition("\n")[0].removeprefix("#!").rpartition(" ")[2]

    def build(self, files: Mapping[str, Path], scratch: Path, every_stage: bool = False) -> dict[str, bytes]:
        """Compile a folder of these files. Returns the log and, if the build succeeded, its results."""
        model_type = "onnx" if any(place.lower().endswith(".onnx") for place in files) else "caffe"
        command = ["hb_mapper", "makertbin", "--config", BUILD_CONFIG, "--model-type", model_type]
        patterns = [f"{BUILD_OUTPUT}/{name}" for name in BUILD_RESULTS + (OTHER_RESULTS if every_stage else ())]
        status, log, results = self.run(command, files, patterns, scratch)
        return {BUILD_LOG: log} | ({} if status else results)


def find_hb_mapper(place: str | None) -> bool:
    """Whether it is in the given place or, with none given, anywhere on this machine."""
    return Toolchain().holds(place) if place else Toolchain().is_here()
