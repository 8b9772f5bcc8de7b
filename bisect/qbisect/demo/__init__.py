"""A small detector, its int8 quantized model and the pictures that it knows. scripts/make_demo.py makes the models."""
