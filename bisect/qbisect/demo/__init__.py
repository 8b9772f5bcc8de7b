"""A small detector, its int8 twin and the pictures that it knows. scripts/make_demo.py makes the models."""
