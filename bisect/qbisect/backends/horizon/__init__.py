"""What is particular to D-Robotics builds: their configs, their inputs, and proof on the compiled model."""
