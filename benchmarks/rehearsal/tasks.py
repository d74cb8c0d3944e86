"""Reads an executed graph as tasks that do some work on a device, and wait for each other."""

import functools
import graphlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.devices import local_name
from multi_gpu.diagnostics.placement.executed import flops_of
from multi_gpu.partition.emit.launches import size_of

LAUNCH, UNFUSED, ALL_REDUCE, FREE = "launch", "unfused op", "all-reduce", "free"
_REDUCTIONS = ("Sum", "Mean", "Max", "Softmax", "SparseSoftmaxCrossEntropyWithLogits")
# These ops start no kernel on a GPU.
_FREE_OPS = """_Arg _Retval _SwitchN AssignVariableOp Const EnsureShape Enter Exit ExpandDims
    Identity IdentityN LoopCond Merge NextIteration NoOp ReadVariableOp Reshape Shape ShapeN Size
    Squeeze StopGradient Switch"""
_FREE = frozenset(_FREE_OPS.split())


@dataclass
class Work:
    flops: Counter = field(default_factory=Counter)  # The keys are the bytes that one number takes.
    memory_bytes: int = 0
    # A launch stores these bytes for a later one. One function might have fused them away.
    stored_bytes: int = 0


class Input(NamedTuple):
    task: "Task"
    index: int | None  # None stands for a control edge.
    size: int


@dataclass(eq=False)
class Task:
    node: object
    device: int | None  # None stands for the host.
    kind: str
    inputs: list[Input]
    work: Work
    # For an all-reduce, these are the tasks of all its devices.
    group: list["Task"] = field(default_factory=list)

    def waits_for(self, source):
        """Whether `source` is on another GPU."""
        return None not in (self.device, source.device) and self.device != source.device


def tasks_of(executed, traced, devices):
    """The tasks of the GraphDef `executed` in an order in which they can run.

    `traced` is the graph that it was made from, which knows the shapes. A loop counts as one
    iteration.
    """
    nodes = {node.name: node for node in executed.node}
    index_of = {local_name(name): index for index, name in enumerate(devices)}
    spec_of, work_of = _specs(executed, traced), functools.cache(lambda n: _launch_work(traced, n))
    tasks, groups = {}, {}
    for name in _in_order(nodes):
        node = nodes[name]
        sources = [pair for pair in map(_source, node.input) if pair[0] in tasks]
        operands = [spec_of(nodes[source], at) for source, at in sources if at is not None]
        sizes = iter(map(_bytes, operands))
        inputs = [Input(tasks[each], at, 0 if at is None else next(sizes)) for each, at in sources]
        kind, work = _kind(node), Work()
        if kind == LAUNCH:
            work = work_of(node.attr["f"].func.name)
        elif kind == UNFUSED:
            _add_work(work, node, operands, result := spec_of(node, 0))
            kind = FREE if _is_sizes(result) else kind
        tasks[name] = task = Task(node, index_of.get(local_name(node.device)), kind, inputs, work)
        if kind == ALL_REDUCE:
            task.group = groups.setdefault(_group_of(node), [])
            task.group.append(task)
    return list(tasks.values())


def _in_order(nodes):
    """The names of the nodes, with each part of an all-reduce after the inputs of all its parts."""
    sorter = graphlib.TopologicalSorter()
    for name, node in nodes.items():
        earlier = [_source(each)[0] for each in node.input]
        earlier = [each for each in earlier if nodes[each].op != "NextIteration"]
        if _kind(node) == ALL_REDUCE:
            sorter.add(("joined", _group_of(node)), *earlier)
            earlier = [("joined", _group_of(node))]
        sorter.add(name, *earlier)
    return [name for name in sorter.static_order() if name in nodes]


def _source(text):
    name, _, index = text.removeprefix("^").partition(":")
    return name, None if text.startswith("^") else int(index or 0)


def _kind(node):
    if node.op == "NcclAllReduce":
        return ALL_REDUCE
    if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
        return LAUNCH
    return FREE if node.op in _FREE else UNFUSED


def _group_of(node):
    return node.attr["shared_name"].s


def _specs(executed, traced):
    """A function that gives the shape and type of a node's output, or None if it has none."""
    known = {op.name: op for op in traced.get_operations()}
    inferred = functools.cache(lambda: graphs.inferred_tensors(executed))

    def spec_of(node, index):
        op = known.get(node.name)
        if op is not None and (op.type == node.op or node.op == "Const"):
            return op.outputs[index] if op.outputs else None
        if node.op in ("Const", "_Arg") or index >= len(found := inferred().get(node.name, ())):
            return None
        shape = found[index].shape
        sizes = None if shape.unknown_rank else [max(dim.size, 0) for dim in shape.dim]
        return tf.TensorSpec(sizes, found[index].dtype)

    return spec_of


def _bytes(spec):
    is_numbers = spec is not None and (spec.dtype.is_numeric or spec.dtype.is_bool)
    return size_of(spec) if is_numbers else 0


def _is_sizes(spec):
    """Whether a tensor holds no more than a shape. The host computes those."""
    return 0 < _bytes(spec) <= 32 and spec.dtype == tf.int32


def _add_work(work, node, operands, result):
    """Adds an op that reads its operands from memory, and writes its result there."""
    shapes = [spec.shape if spec is not None else tf.TensorShape(None) for spec in operands]
    if _bytes(result):
        sizes = [shape.as_list() if shape.is_fully_defined() else [0] for shape in shapes]
        work.flops[result.dtype.size] += flops_of(node, sizes, result.shape.as_list())
    passes = 3 if node.op.startswith("Assign") else 1  # It also reads and writes its variable.
    work.memory_bytes += passes * sum(map(_bytes, [*operands, result]))


def _launch_work(outer, name):
    """Only products, reductions and updates count. XLA is taken to fuse all else into them."""
    body, work, in_memory = graphs._function(outer, name).graph, Work(), set()
    for op in _needed_ops(body):
        if names := graphs.called_names(op):
            inner = max((_launch_work(body, each) for each in names), key=lambda w: w.memory_bytes)
            work.flops.update(inner.flops)
            work.memory_bytes += inner.memory_bytes
        elif _is_unfusable(op):
            _add_work(work, op.node_def, list(op.inputs), op.outputs[0] if op.outputs else None)
            in_memory.update(map(id, [*op.inputs, *op.outputs]))
    results = (t.op.inputs[0] if t.op.type == "Identity" else t for t in body.outputs)
    work.stored_bytes = sum(_bytes(t) for t in results if id(t) not in in_memory)
    return work


def _needed_ops(body):
    """The ops that XLA keeps: those that a result or a variable needs, each only once."""
    live = {*(tensor.op for tensor in body.outputs), *body.control_outputs}
    for op in reversed(ops := graphs.ops_in_order(body)):
        if op in live:
            live.update(tensor.op for tensor in op.inputs)
    first, equal = {}, {}
    for op in filter(live.__contains__, ops):
        operands = [(equal[tensor.op], tensor.value_index) for tensor in op.inputs]
        is_unique = op.type == "Placeholder" or graphs.is_stateful(op)
        key = op if is_unique else (op.type, graphs.attributes_key(op), *operands)
        equal[op] = first.setdefault(key, op)
    return list(first.values())


def _is_unfusable(op):
    if op.type in ("Sum", "Mean") and op.inputs[0].shape == op.outputs[0].shape:
        return False
    kinds = ("Conv", "MatMul", "Einsum", "AssignAddV", "AssignSubV", "AssignV")
    return op.type in _REDUCTIONS or any(kind in op.type for kind in kinds)
