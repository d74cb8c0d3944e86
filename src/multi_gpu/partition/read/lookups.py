"""Rewrites lookups in tables, so that each shard can look up its own rows.

Keras 2 gathers straight from the variable, which only the variable's own device can do.
"""

from collections.abc import Collection

import tensorflow as tf

from multi_gpu.partition.ir.values import Node, Program, Value
from multi_gpu.partition.read.folding import folded

# A table's copies take memory, so a batch must look up at least about one part in this many.
_MOST_TABLE_BYTES_FOR_EACH_LOOKED_UP = 64
_PASS_A_TABLE_ON = ("ReadVariableOp", "Identity", "Cast", "Transpose")


def expand_lookups(program: Program, frozen: Collection[Value]) -> None:
    """Makes a lookup a read and a gather, if the table is frozen or smaller than the result."""
    scratch, nodes = tf.Graph(), []
    for node in program.nodes:
        if node.type == "ResourceGather" and not (node.attr("batch_dims") or node.is_checked):
            read, lookup = _written_out(node, scratch)
            if node.inputs[0] in frozen or 0 < read.outputs[0].nbytes < node.outputs[0].nbytes:
                nodes += [read, lookup]
                lookup.outputs[0].node = lookup
                continue
        nodes.append(node)
    program.nodes = nodes
    _choose_kept_tables(program, frozen)


def _choose_kept_tables(program: Program, frozen: Collection[Value]) -> None:
    """Marks the frozen tables that cost less to mirror than to look up, or that a product uses."""
    handles = {handle: handle for handle in frozen}
    lookups: list[Node] = []
    in_products: set[Value] = set()
    for node in program.nodes:
        if node.type == "GatherV2":
            lookups.append(node)
        elif node.type in _PASS_A_TABLE_ON and node.inputs[0] in handles:
            handles[node.outputs[0]] = handles[node.inputs[0]]
        elif "MatMul" in node.type or node.type == "Einsum":
            in_products.update(handles[value] for value in node.inputs if value in handles)
    for node in lookups:
        if (table := node.inputs[0]) in handles:
            most = _MOST_TABLE_BYTES_FOR_EACH_LOOKED_UP * node.outputs[0].nbytes
            table.is_kept_everywhere |= handles[table] in in_products or table.nbytes <= most


def _written_out(node: Node, scratch: tf.Graph) -> list[Node]:
    handle, indices = node.inputs
    with scratch.as_default():
        table = tf.raw_ops.ReadVariableOp(resource=handle.stand_in(), dtype=node.attr("dtype"))
        gather = tf.raw_ops.GatherV2(params=table, indices=indices.stand_in(), axis=0).op
    read = Node(table.op, f"{node.name}/table", [handle])
    read.outputs = [Value(table, table.shape, read)]
    operands = [*read.outputs, indices, folded(gather.inputs[2], 0)]
    return [read, Node(gather, node.name, operands, node.outputs)]
