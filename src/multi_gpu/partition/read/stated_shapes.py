"""Shapes that only Python knows, as where a lookup or a `tf.py_function` is given its input's.

A trace of open batch size records them with that size missing. A second trace, with the batch's own
shapes, supplies it. Nothing of that trace is run, and each shape is checked when the step runs.
"""

import re
from collections import defaultdict

import tensorflow as tf

from multi_gpu.partition.ir.values import Node, Program
from multi_gpu.partition.ir.work import is_heavy

StatedShapes = dict[str, list[tf.TensorShape]]


def lacks_shapes(program: Program) -> bool:
    """Whether heavy work would stay on one device for want of a shape."""
    heavy = (inner for node in program.nodes for inner in node.walk() if is_heavy(inner))
    return not all(node.inputs[0].is_static and node.inputs[1].is_static for node in heavy)


def stated_shapes(program: Program, witness: Program) -> StatedShapes:
    """For nodes of `program`, by name, the output shapes of their twins in `witness`."""
    twins = _families(witness)
    return {
        node.name: [value.shape for value in twin.outputs]
        for family, nodes in _families(program).items()
        if len(nodes) == len(twins[family])
        for node, twin in zip(nodes, twins[family], strict=True)
    }


def _families(program: Program) -> dict[tuple[str, str, int], list[Node]]:
    """The numbers that make names unique differ from one trace to the next."""
    families = defaultdict(list)
    for node in program.nodes:
        family = re.sub(r"_\d+(?=/|$)", "", node.name), node.type, len(node.outputs)
        families[family].append(node)
    return families
