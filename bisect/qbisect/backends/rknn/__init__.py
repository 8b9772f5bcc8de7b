"""Rockchip's NPUs, through rknn-toolkit2's hybrid quantization."""
