"""The executing half of qbisect: subgraphs, runtimes, caches and the Ray pool. Nothing here is public."""

import os

# onnxruntime reads this when it is imported, and would otherwise send telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
