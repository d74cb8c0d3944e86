"""Small functions that, with their gradients, contain every op that has a rule.

A sample is a function and the shapes of its inputs, which are floats between 0.1 and 1. Its key
names the op types that it is there for, and may go on with a colon and a remark. It takes sizes
from `tf.shape`, so that it can be traced with them open. Several axes are multiples of the batch's
rows, so that a wrong axis gets tried.
"""

from . import arithmetic, elementwise, lists, networks, places, shapes

SAMPLES = {
    name: sample
    for module in (elementwise, arithmetic, shapes, networks, lists, places)
    for name, sample in module.SAMPLES.items()
}
