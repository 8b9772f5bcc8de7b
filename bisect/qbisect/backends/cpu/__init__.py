"""ONNX Runtime on this machine's CPU, where the cost is time and there are no 16-bit kernels."""
