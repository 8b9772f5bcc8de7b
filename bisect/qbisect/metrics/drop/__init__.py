"""The drop: the share of the task's accuracy that a model loses against float, estimated without labels."""
