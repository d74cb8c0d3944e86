"""Moves the ops of an emitted graph into compiled functions, one for each launch."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from multi_gpu.compat import graphs, xla
from multi_gpu.compat.types import ConcreteFunction
from multi_gpu.partition.emit.blocks import SHARD_SCOPE, scope
from multi_gpu.partition.emit.compilable import READS_ONLY_SHAPES, DataFlow, compilable
from multi_gpu.partition.emit.launches import Edges, Launch, plan_launches, size_of
from multi_gpu.partition.emit.schedule import shard_of, sources_of, state_order
from multi_gpu.partition.ir.values import CALLS
from multi_gpu.partition.rules.arithmetic import BROADCASTING
from multi_gpu.sharding import Sharding

_ELEMENTWISE = {*BROADCASTING.split(), "BiasAdd"}
# XLA computes the operand of such an op on the fly. A product or a maximum needs it stored.
_FUSING = {*_ELEMENTWISE, "Mean", "Pad", "ReluGrad", "Sum"}


@dataclass
class _Body:
    """The ops of one launch in program order, and the tensors that it takes and gives."""

    launch: Launch
    ops: list[tf.Operation]
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]


def compile_with_xla(results: Sequence[tf.Tensor], sharding: Sharding) -> list[tf.Tensor]:
    """Rewrites the graph that is being traced, and returns what now stands for its `results`."""
    graph = tf.compat.v1.get_default_graph()
    flow = DataFlow(graph)
    sources, suited = _live_ops(graph, results), compilable(graph, flow)
    constants = _free_of_data(sources, suited)
    launches = plan_launches(sources, suited - constants, sharding)
    rewriter = _Rewriter(graph, flow)
    for body in _bodies(launches, constants, results):
        rewriter.add(body)
    for op in launches.keys() & rewriter.ops:
        xla.keep_uncompiled(op)
    xla.keep_only(graph, rewriter.ops)
    return list(map(rewriter.current, results))


def _has_effects(op: tf.Operation) -> bool:
    return graphs.is_stateful(op) and op.type != "ReadVariableOp"


def _live_ops(graph: tf.Graph, results: Sequence[tf.Tensor]) -> Edges:
    """The ops that must run, in program order, each with the ops that it waits for."""
    live, ops = {tensor.op for tensor in results}, []
    for op in reversed(graphs.ops_in_order(graph)):
        if op in live or _has_effects(op):
            live.update(sources_of(op))
            ops.append(op)
    ops.reverse()
    stateful = filter(graphs.is_stateful, ops)
    earlier = state_order([op for op in stateful if not graphs.runs_independently(op)])
    return {op: sources_of(op) + earlier[op] for op in ops}


def _free_of_data(sources: Edges, suited: Collection[tf.Operation]) -> set[tf.Operation]:
    """The ops that compute from constants and shapes alone, without crossing between shards.

    Each launch repeats these, because XLA must know their results when it compiles.
    """
    found: set[tf.Operation] = set()
    for op, earlier in sources.items():
        is_plain = op in suited and not (graphs.is_stateful(op) or op.control_inputs)
        if is_plain and op.type not in ("EnsureShape", *CALLS):
            unknown = (source for source in earlier if source.type not in READS_ONLY_SHAPES)
            if all(each in found and shard_of(each) in (None, shard_of(op)) for each in unknown):
                found.add(op)
    return found


def _is_cheap_to_repeat(op: tf.Operation) -> bool:
    """Whether a later launch should compute this op again, as XLA would within one function.

    The op's one large operand is then kept in place of its result, such as a float16 tensor in
    place of its cast to float32.
    """
    if op.type not in _ELEMENTWISE or op.control_inputs or not size_of(result := op.outputs[0]):
        return False
    large = [t for t in op.inputs if t.shape == result.shape or not size_of(t)]
    users = {user.type for user in result.consumers()} - _FUSING
    return len(large) == 1 and 0 < size_of(large[0]) <= size_of(result) and not users


def _bodies(
    launches: dict[tf.Operation, Launch],
    constants: Collection[tf.Operation],
    results: Sequence[tf.Tensor],
) -> list[_Body]:
    """The body of each launch, in an order in which they can run. Ops that none needs are gone."""
    members: dict[Launch, list[tf.Operation]] = defaultdict(list)
    for op, launch in launches.items():
        members[launch].append(op)
    position = {op: index for index, op in enumerate(launches)}
    wanted_ops = {tensor.op for tensor in results}
    wanted = set(map(id, results))

    def runs_in(launch: Launch, op: tf.Operation) -> bool:
        if launches[op] == launch or launch.place is None:
            return launches[op] == launch
        return op in constants or (launches[op].place == launch.place and _is_cheap_to_repeat(op))

    bodies = []
    # A launch may take the results of the uncompiled ops of its own stage, so those come first.
    for launch in sorted(members, key=lambda each: (-each.stage, each.place is None)):
        pending = [op for op in members[launch] if op in wanted_ops or _has_effects(op)]
        outputs = [tensor for op in pending for tensor in op.outputs if id(tensor) in wanted]
        found = set(pending)
        while pending:
            op = pending.pop()
            for source in set(sources_of(op)) - found:
                if runs_in(launch, source):
                    found.add(source)
                    pending.append(source)
                else:
                    wanted_ops.add(source)
        ops = sorted(found, key=position.__getitem__)
        inputs = {id(t): t for op in ops for t in op.inputs if t.op not in found}
        wanted.update(inputs)
        bodies += [_Body(launch, ops, list(inputs.values()), outputs)] if ops else []
    return bodies[::-1]


class _Rewriter:
    """Adds a call for each launch, and connects the uncompiled ops to the calls."""

    def __init__(self, graph: tf.Graph, flow: DataFlow) -> None:
        self.ops: list[tf.Operation] = []
        self._graph = graph
        self._flow = flow
        self._tensors: dict[int, tf.Tensor] = {}
        self._calls: dict[tf.Operation, tf.Operation] = {}
        self._functions: dict[Hashable, ConcreteFunction] = {}

    def current(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._tensors.get(id(tensor), tensor)

    def add(self, body: _Body) -> None:
        if (place := body.launch.place) is None:
            for op in body.ops:
                self._reconnect(op)
            return
        function = self._function_for(body)
        awaited = {source for op in body.ops for source in op.control_inputs} - set(body.ops)
        name = "" if place.shard is None else f"{SHARD_SCOPE}{place.shard}"
        with scope(name, place.device), tf.control_dependencies(self._current_ops(awaited)):
            outputs = function(*map(self.current, body.inputs))
        for old, new in zip(body.outputs, outputs, strict=True):
            new.set_shape(old.shape)
            self._tensors[id(old)] = new
        self.ops.append(call := self._graph.get_operations()[-1])
        self._calls.update((op, call) for op in body.ops if op not in self._calls)

    def _current_ops(self, ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        return [self._calls.get(op, op) for op in ops]

    def _reconnect(self, op: tf.Operation) -> None:
        for index, tensor in enumerate(op.inputs):
            if id(tensor) in self._tensors:
                graphs.replace_input(op, index, self.current(tensor))
        xla.replace_control_inputs(op, self._current_ops(op.control_inputs))
        self._calls[op] = op
        self.ops.append(op)

    def _function_for(self, body: _Body) -> ConcreteFunction:
        """Launches with equal bodies share a function, which a device then compiles only once."""
        tensors = [*body.inputs, *(tensor for op in body.ops for tensor in op.outputs)]
        number = {id(tensor): index for index, tensor in enumerate(tensors)}
        specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in body.inputs)
        operands = [tuple(number[id(tensor)] for tensor in op.inputs) for op in body.ops]
        outputs = tuple(number[id(tensor)] for tensor in body.outputs)
        kinds = tuple((op.type, graphs.attributes_key(op)) for op in body.ops)
        shapes = tuple(tensor.shape for tensor in tensors)
        is_constant = not any(map(self._flow.varies, body.inputs))

        def launch(*inputs: tf.Tensor) -> list[tf.Tensor]:
            if is_constant:
                # TensorFlow would work out a stateless call in advance, and without XLA. It would
                # then draw other random numbers.
                tf.raw_ops.RandomUniform(shape=[0], dtype=tf.float32, seed=1, name="stateful")
            made = list(inputs)
            for op, indices in zip(body.ops, operands, strict=True):
                for tensor in graphs.copy_op(op, [made[index] for index in indices], op.name):
                    if tensor.shape.rank is None:  # A copied read or call has lost its shape.
                        tensor.set_shape(shapes[len(made)])
                    made.append(tensor)
            return [made[index] for index in outputs]

        if (key := (specs, kinds, shapes, is_constant, *operands, outputs)) not in self._functions:
            compiled = tf.function(launch, jit_compile=True, autograph=False)
            self._functions[key] = compiled.get_concrete_function(*specs)
        return self._functions[key]
