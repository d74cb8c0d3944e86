"""Shapes that only Python knows, as where a lookup or a `tf.py_function` is given its input's.

A trace of open batch size records them with that size missing. A second trace, with the batch's own
shapes, supplies it. Nothing of that trace is run, and each shape is checked when the step runs.
"""

import re
from collections import defaultdict

import tensorflow as tf

from multi_gpu.partition.ir.sizes import unknowns_in
from multi_gpu.partition.ir.values import Node, Program
from multi_gpu.partition.ir.work import is_heavy
from multi_gpu.partition.rules.registry import SIZINGS

StatedShapes = dict[str, list[tf.TensorShape]]


def lacks_shapes(program: Program) -> bool:
    """Whether heavy work has an operand whose shape comes from an op that does not tell it."""
    heavy = (inner for node in program.nodes for inner in node.walk() if is_heavy(inner))
    operands = [value for node in heavy for value in node.inputs[:2]]
    if any(value.rank is None for value in operands):
        return True
    sources = (unknown.value.node for value in operands for unknown in unknowns_in(value.dims))
    return any(
        node and node.type not in (*SIZINGS, "Where", "SegmentSum", "SegmentMean")
        for node in sources
    )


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
