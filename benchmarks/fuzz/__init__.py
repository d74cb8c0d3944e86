"""The differential fuzzer's long runs. The fuzzer itself is in tests/multi_gpu/fuzz."""

import gc
import logging

import tensorflow as tf

import tests.multi_gpu.conftest  # noqa: F401  (the tests' devices and settings)

tf.get_logger().setLevel(logging.ERROR)  # every program is a new trace, which TensorFlow warns of
# Most of the time goes into building graphs in Python.
tf.debugging.disable_traceback_filtering()
gc.freeze()
gc.set_threshold(100_000)
