"""Counts each device's ops, arithmetic and traffic in the graphs that TensorFlow ran."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.compat.types import GraphDef, NodeDef, TensorProperties
from multi_gpu.devices import local_name
from multi_gpu.diagnostics.placement.report import DeviceWork
from multi_gpu.partition.emit.blocks import SHARD_SCOPE

Shapes = dict[str, list[int]]

_SHAPES_SCOPE = "runtime_shapes"
_NO_WORK = ("Const", "Identity", "NoOp", "EnsureShape", "Enter", "Exit", "Merge", "Switch")
_BATCH_SLICES = (graphs.ARGUMENT_OP, "Const")
_ALL_REDUCES = {"CollectiveReduceV2", "NcclAllReduce"}


def report_open_shapes(seen: Shapes) -> None:
    """Has the graph that is being traced put into `seen` the shapes that it learns as it runs."""
    graph = tf.compat.v1.get_default_graph()
    tensors = [t for op in graph.get_operations() for t in op.outputs if t.dtype.is_numeric]
    tensors = [tensor for tensor in tensors if not tensor.shape.is_fully_defined()]

    def note(*shapes: np.ndarray) -> None:
        seen.update(zip((t.name for t in tensors), map(np.ndarray.tolist, shapes), strict=True))

    if tensors:
        with graph.name_scope(f"{_SHAPES_SCOPE}/"):
            tf.numpy_function(note, list(map(tf.shape, tensors)), [])


def tally(functions: list[Any], rows: int = 0, seen: Shapes | None = None) -> dict[str, DeviceWork]:
    """The work of each device, by local name, in the functions of `graphs.executed_graphs`.

    `seen` has the shapes that tensors of unknown shape had in the run. Any other unknown size
    counts as `rows`.
    """
    work: dict[str, DeviceWork] = defaultdict(DeviceWork)
    for function in functions:
        if not any(SHARD_SCOPE in node.name for node in function.post_optimization_graph.node):
            continue  # This is an eager op, such as one that builds the optimizer.
        # Only the shards' ops are counted as forward or backward; the others serve all rows.
        for graph in function.partition_graphs:
            for node in graph.node:
                if SHARD_SCOPE in node.name and node.op not in (*_NO_WORK, *graphs.TRANSFER_OPS):
                    counts = work[local_name(node.device)]
                    if "gradient_tape/" in node.name or "gradients/" in node.name:
                        counts.backward_ops += 1
                    else:
                        counts.forward_ops += 1
        _tally_tensors(function.post_optimization_graph, work, rows, seen or {})
    return work


def _tally_tensors(graph: GraphDef, work: dict[str, DeviceWork], rows: int, seen: Shapes) -> None:
    tensors = graphs.inferred_tensors(graph)
    for name, shape in seen.items():
        op, index = _source(name)
        for tensor in tensors.get(op, [])[index : index + 1]:
            tensor.shape.CopyFrom(tf.TensorShape(shape).as_proto())
    devices = {node.name: local_name(node.device) for node in graph.node}
    ring = len({devices[node.name] for node in graph.node if node.op in _ALL_REDUCES})
    sent: set[tuple[str, int, str]] = set()
    for node in (node for node in graph.node if not node.name.startswith(_SHAPES_SCOPE)):
        here = work[devices[node.name]]
        sources = [_source(name) for name in node.input if not name.startswith("^")]
        inputs = [tensors[name][index] for name, index in sources]
        outputs = tensors.get(node.name, [])
        for (name, index), tensor in zip(sources, inputs, strict=True):
            # TensorFlow sends a tensor to a device once, however many ops there use it.
            if devices[name] != devices[node.name] and (name, index, node.device) not in sent:
                sent.add((name, index, node.device))
                work[devices[name]].bytes_out += _bytes(tensor)
                here.bytes_in += _bytes(tensor)
        if node.op in _ALL_REDUCES:
            each_way = 2 * _bytes(inputs[0]) * (ring - 1) // ring
            here.bytes_in += each_way
            here.bytes_out += each_way
        # Grappler loses some sizes in a shard's loop. They count as 0, as `rows` would be too many.
        unknown = 0 if SHARD_SCOPE in node.name else rows
        _tally_work(node, _shapes(inputs), _shapes(outputs), graph, here, unknown)
        if node.op not in _BATCH_SLICES:
            here.largest_tensor_bytes = max([here.largest_tensor_bytes, *map(_bytes, outputs)])


def _tally_work(
    node: NodeDef,
    inputs: list[tf.TensorShape],
    outputs: list[tf.TensorShape],
    graph: GraphDef,
    here: DeviceWork,
    unknown: int,
) -> None:
    # These are the functions that Grappler could not inline.
    for body in graphs.bodies_of(node, inputs, graph):
        for op in body.get_operations():
            operands, results = ([t.shape for t in each] for each in (op.inputs, op.outputs))
            _tally_work(op.node_def, operands, results, graph, here, unknown)
    if not outputs:
        return
    shapes = [*inputs, outputs[0]]
    *operand_sizes, sizes = (_dims(shape, unknown) for shape in shapes)
    flops = flops_of(node, operand_sizes, sizes)
    here.flops += flops
    if not all(shape.is_fully_defined() for shape in shapes):
        here.estimated_flops += flops
    if "Random" in node.op and "Key" not in node.op:
        here.random_samples += math.prod(_dims(outputs[0]))


def _source(name: str) -> tuple[str, int]:
    node, _, index = name.partition(":")
    return node, int(index or 0)


def _shapes(tensors: list[TensorProperties]) -> list[tf.TensorShape]:
    # Grappler numbers the unknown sizes that it knows to be equal, from -2 down.
    return [
        tf.TensorShape(None)
        if tensor.shape.unknown_rank
        else tf.TensorShape([None if dim.size < 0 else dim.size for dim in tensor.shape.dim])
        for tensor in tensors
    ]


def _dims(shape: tf.TensorShape, unknown: int = 0) -> list[int]:
    sizes = [None] if shape.rank is None else shape.as_list()
    return [unknown if size is None else size for size in sizes]


def _bytes(tensor: TensorProperties) -> int:
    dtype = tf.as_dtype(tensor.dtype)
    if not (dtype.is_numeric or dtype.is_bool):
        return 0
    return math.prod(_dims(*_shapes([tensor]))) * dtype.size


def flops_of(node: NodeDef, inputs: list[list[int]], output: list[int]) -> int:
    """The floating-point operations of a matrix product or convolution, two for each term.

    Op types are matched by substring, because fused and oneDNN ops have longer names.
    """
    if node.op == "SparseTensorDenseMatMul":
        return 2 * math.prod(inputs[1]) * output[-1]
    if node.op.startswith(("CudnnRNNV", "CudnnRNNBackprop")) or node.op == "CudnnRNN":
        return (4 if "Backprop" in node.op else 2) * math.prod(inputs[0][:2] + inputs[3])
    if "MatMul" in node.op and "Sparse" not in node.op and len(inputs[0]) >= 2:
        transposed = any(
            node.attr[flag].b for flag in ("transpose_a", "adj_x") if flag in node.attr
        )
        return 2 * math.prod(output) * inputs[0][-2 if transposed else -1]
    if node.op.endswith("Einsum"):
        terms = node.attr["equation"].s.decode().partition("->")[0].split(",")
        sizes: dict[Any, int] = {}
        for term, dims in zip(terms, inputs, strict=True):
            before, _, after = term.partition("...")
            labels = [*before, *range(len(before) + len(after) - len(dims), 0), *after]
            sizes.update(zip(labels, dims, strict=False))
        return 2 * math.prod(sizes.values())
    if "Conv" not in node.op or len(inputs) < 2:
        return 0
    if "BackpropFilter" in node.op:
        features, kernel = inputs[2], output
    else:
        features, kernel = inputs[2] if "BackpropInput" in node.op else output, inputs[1]
    return 2 * math.prod(features) * math.prod(kernel[: -2 if "Depthwise" in node.op else -1])
