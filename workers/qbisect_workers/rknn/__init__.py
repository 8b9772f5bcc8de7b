"""Rockchip: the compiler and the simulator of rknn-toolkit2."""
