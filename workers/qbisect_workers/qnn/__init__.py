"""Qualcomm: its compiler and emulator for the HTP, through ONNX Runtime."""
