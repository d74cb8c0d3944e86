"""Small functions that, with their gradients, contain every op that has a rule.

A sample is a function and the shapes of its inputs, which are floats between 0.1 and 1. Its key
names the op types that it is there for, and may go on with a colon and a remark. It takes sizes
from `tf.shape`, so that it can be traced with them open. Several axes are multiples of the batch's
rows, so that a wrong axis gets tried.
"""

from . import arithmetic, elementwise, lists, networks, shapes
from .more import MORE_SAMPLES

__all__ = ["MORE_SAMPLES", "SAMPLES"]

SAMPLES = (
    elementwise.SAMPLES | arithmetic.SAMPLES | shapes.SAMPLES | networks.SAMPLES | lists.SAMPLES
)
