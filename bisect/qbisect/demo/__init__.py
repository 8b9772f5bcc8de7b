"""A small detector, its int8 model and the images that it knows. scripts/make_demo.py makes the models."""
