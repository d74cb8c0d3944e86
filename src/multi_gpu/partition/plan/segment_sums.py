"""Adds up the gradients of several gathers from one tensor separately.

TensorFlow would first concatenate their rows, which would bring them all to one device.
"""

import numpy as np
import tensorflow as tf

from multi_gpu.partition.ir.values import Node, Program, Value
from multi_gpu.partition.ir.work import heavy_work_and_its_sources


def unjoin_segment_sums(program: Program) -> None:
    """Rewrites the sums that feed heavy work.

    An embedding's gradient stays as it is, since each part would be as large as the table.
    """
    chosen = {node for node in program.nodes if node.type == "UnsortedSegmentSum"}
    chosen &= heavy_work_and_its_sources(program) if chosen else set()
    program.nodes = [
        each for node in program.nodes for each in (_unjoined(node) if node in chosen else [node])
    ]


def _unjoined(node: Node) -> list[Node]:
    terms, ids, count = node.inputs
    result, parts = node.outputs[0], _parts(terms, ids)
    if len(parts) < 2 or result.rank is None or result in result.measured_on or node.is_checked:
        return [node]
    nodes, addends = [], []
    for index, (own_terms, own_ids) in enumerate(parts):
        if own_terms.dims == result.dims and _counts_up(own_ids):  # This part is already dense.
            addends.append(own_terms)
            continue
        nodes.append(part := Node(node.op, f"{node.name}/{index}", [own_terms, own_ids, count]))
        part.outputs = [result.like(node=part)]
        addends += part.outputs
    with tf.Graph().as_default():
        op = tf.raw_ops.AddN(inputs=[result.stand_in()] * len(addends)).op
    result.node = Node(op, node.name, addends, [result])
    return [*nodes, result.node]


def _parts(terms: Value, ids: Value) -> list[tuple[Value, Value]]:
    pieces = [_joined_from(value) for value in (terms, ids)]
    if pieces[0] and [v.dims[0] for v in pieces[0]] == [v.dims[0] for v in pieces[1]]:
        return [part for pair in zip(*pieces, strict=True) for part in _parts(*pair)]
    return [(terms, ids)]


def _joined_from(value: Value) -> list[Value]:
    node = value.node
    is_joined = node and node.type == "ConcatV2" and node.inputs[-1].constant == 0
    return node.inputs[:-1] if node and is_joined and all(v.rank for v in node.inputs[:-1]) else []


def _counts_up(ids: Value) -> bool:
    if ids.node and ids.node.type == "Cast":
        return _counts_up(ids.node.inputs[0])
    if ids.node and ids.node.type == "Range":
        return [value.constant for value in ids.node.inputs[::2]] == [0, 1]
    return ids.constant is not None and np.array_equal(ids.constant, range(ids.constant.size))
