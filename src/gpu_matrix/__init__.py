"""The host side of the reproducibility suite. Never imports TensorFlow."""

from multi_gpu_common import aliases

aliases.install(__name__)
