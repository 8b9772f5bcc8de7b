"""Qualcomm's HTP, through ONNX Runtime's QNN execution provider."""
