"""Inspects the graphs that GPUs would get, on a machine that need not have any."""

import os

# oneDNN would rewrite the graphs on the CPUs that stand in for GPUs.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
