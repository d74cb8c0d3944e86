"""Models, data sets and the `multi-gpu-train` command."""

from multi_gpu_common import aliases

aliases.install(__name__)
