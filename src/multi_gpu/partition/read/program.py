"""Reads a traced graph as a flat list of nodes, with calls inlined and static shapes folded."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from multi_gpu.compat import derivatives, graphs
from multi_gpu.compat.op_types import BRANCHES, LOOPS, branch_taken
from multi_gpu.partition.ir.sizes import Open
from multi_gpu.partition.ir.values import CALLS, Node, Program, Value
from multi_gpu.partition.read.expansions import expansion_of
from multi_gpu.partition.read.folding import (
    fold_node,
    fold_query,
    folded,
    is_small_constant,
    known_scalar,
)
from multi_gpu.partition.read.inference import (
    either_item,
    forget_foreign_sizes,
    infer,
    is_empty,
    is_only_change,
    item_after_loop,
)
from multi_gpu.partition.read.rewrites import Rewrite, as_einsum, with_kept_axes
from multi_gpu.partition.read.stated_shapes import StatedShapes
from multi_gpu.partition.read.stateless_draws import STATELESS_VERSIONS, split_off_state
from multi_gpu.partition.read.versions import Versions


def read_program(
    graph: tf.Graph,
    parameters: Sequence[tf.Tensor] | None = None,
    arguments: Sequence[tf.Tensor] = (),
    stated: StatedShapes | None = None,
    device_type: str = "CPU",
    equal_axes: Sequence[Sequence[tuple[int, int]]] = (),
    rounds_as_if_open: bool = False,
) -> Program:
    """Reads a traced graph, whose inputs are `parameters` or else the graph's own.

    The first inputs take their shapes from `arguments`, which may know more than the trace did.
    Each group in `equal_axes` lists the (input, axis) pairs that share one open size. A function
    that has a version for `device_type` is read in that version. Control edges are dropped, because
    the nodes stay in program order, from which `tf.function` orders the stateful ones again.
    """
    reader = _Reader(stated=stated, versions=Versions(device_type))
    inputs = [Value(tensor, tensor.shape) for tensor in parameters or graph.inputs]
    known = list(inputs)
    for index, tensor in enumerate(arguments):
        inputs[index].narrow(tensor.shape)
        if tensor.op.type == "Const":
            known[index] = folded(tensor, tf.get_static_value(tensor))
    reader.made_here.update(inputs)
    if rounds_as_if_open:
        reader.rewrites.append(as_einsum)
    for (first, axis), *others in equal_axes:
        for index, own_axis in others:
            if isinstance(size := inputs[first].dims[axis], Open):
                inputs[index].open_sizes[own_axis] = size
    outputs = reader.read(graph, known, "", parameters)
    return Program(inputs, reader.nodes, outputs, reader.custom_gradients)


class _Reader:
    """Reads a program, or with `outer`, one block of a loop, branch or call."""

    def __init__(
        self,
        outer: _Reader | None = None,
        stated: StatedShapes | None = None,
        versions: Versions | None = None,
    ) -> None:
        self.nodes: list[Node] = []
        self.custom_gradients: list[str] = outer.custom_gradients if outer else []
        self.rewrites: list[Rewrite] = outer.rewrites if outer else [with_kept_axes]
        self._outer = outer
        self._stated = stated or {}
        # Versions are not swapped in a block, because its gradient gets the intermediates through
        # lists and optionals, where they cannot be matched up.
        self._versions = versions
        self.made_here: set[Value] = set()
        self._written: set[Value] = set()  # These are the variables that the block may change.
        self._repeatable: dict[Hashable, list[Value]] = {}
        self._scratch: tf.Graph = outer._scratch if outer else tf.Graph()

    def read(
        self,
        graph: tf.Graph,
        arguments: Sequence[Value],
        prefix: str,
        parameters: Sequence[tf.Tensor] | None = None,
    ) -> list[Value]:
        names = (tensor.name for tensor in parameters or graph.inputs)
        values = dict(zip(names, arguments, strict=True))
        for op in graphs.ops_in_order(graph):
            if op.type == "NoOp" or (op.outputs and op.outputs[0].name in values):
                continue
            inputs = [values[tensor.name] for tensor in op.inputs]
            results = [self._deduplicated(v) for v in self._read_op(op, inputs, prefix + op.name)]
            for tensor, value in zip(op.outputs, results, strict=False):
                # What a branch knows of an outer value's shape may hold only in that branch.
                if not value.is_static and (self._outer is None or value in self.made_here):
                    value.narrow(tensor.shape)
                values[tensor.name] = value
        return [values[tensor.name] for tensor in graph.outputs]

    def _deduplicated(self, value: Value) -> Value:
        """Returns one value for all equal small constants, so that each device makes it once."""
        is_literal = value.node is None or value.node.type == "Const"
        if not (is_literal and is_small_constant(value)):
            return value
        array = np.asarray(value.constant)
        key = value.dtype, array.shape, array.tobytes()
        if key not in self._repeatable:
            self._repeatable[key] = [folded(value.source, array)]
        return self._repeatable[key][0]

    def _read_op(self, op: tf.Operation, inputs: list[Value], name: str) -> list[Value]:
        kind = op.type
        if kind in ("Identity", "IdentityN"):
            if derivatives.has_custom_gradient(op):
                self.custom_gradients.append(name)
            return inputs
        if (answers := fold_query(op, inputs)) is not None:
            return answers
        shapes = [value.shape for value in inputs]
        for rewrite in self.rewrites:
            op, inputs = rewrite(op, inputs, self._scratch)
        if kind in CALLS and graphs.can_be_inlined(op):
            results = self.read(graphs.function_graph(op, "f", shapes), inputs, f"{name}/")
            inline = functools.partial(self.read, prefix=f"{name}/swapped/")
            return self._versions.swap(op, inputs, results, inline) if self._versions else results
        if kind in BRANCHES and (choice := known_scalar(inputs[0])) is not None:
            names = graphs.called_names(op)
            taken = names[branch_taken(op, choice, len(names))]
            return self.read(
                graphs.named_graph(op.graph, taken, shapes[1:]), inputs[1:], f"{name}/"
            )
        if (expansion := expansion_of(op, shapes)) is not None:
            return self.read(expansion, inputs, f"{name}/")
        if kind == "ReadVariableOp" and self._outer and self._is_unchanged(inputs[0]):
            return self._outer._read_op(op, inputs, name)  # It is read once, outside the block.
        if (key := self._key_if_repeatable(op, inputs)) is None:
            return self._read_node(op, inputs, name)
        if key not in self._repeatable:
            self._repeatable[key] = self._read_node(op, inputs, name)
        return self._repeatable[key]

    def _key_if_repeatable(self, op: tf.Operation, inputs: list[Value]) -> Hashable | None:
        """A key that is equal for ops that compute the same, so that these are read only once.

        Grappler would merge them too, but only after each had been copied for every shard.
        """
        is_plain = inputs and op.type not in (*CALLS, *LOOPS, *BRANCHES)
        if (
            is_plain
            and not (op.device or graphs.is_stateful(op) or any(v.is_opaque for v in inputs))
            and all(t.dtype != tf.variant for t in op.outputs)
        ):
            return op.type, *inputs, graphs.attributes_key(op)
        return None

    def _read_node(self, op: tf.Operation, inputs: list[Value], name: str) -> list[Value]:
        kind = op.type
        if kind in STATELESS_VERSIONS and self._outer is None:
            reservation, op, inputs = split_off_state(op, inputs, name, self._scratch)
            self.nodes.append(reservation)
            self.made_here.update(reservation.outputs)
        node = Node(op, name, inputs)
        node.outputs = [Value(tensor, tensor.shape, node) for tensor in op.outputs]
        self.made_here.update(node.outputs)
        results = node.outputs
        if kind in LOOPS:
            results = self._read_loop(node)
        elif kind in BRANCHES:
            self._read_branches(node)
        elif kind in CALLS and op.outputs and graphs.is_compiled(op):
            results = self._read_compiled(node)
        else:
            infer(node, self._scratch)
            self._keep_to_this_scope(node)
            if kind in CALLS:
                self._learn_from_callee(node)
            if (stand_ins := fold_node(node)) is not None:
                return stand_ins
            self._take_stated_shapes(node)
        self.nodes.append(node)
        self.made_here.update(node.outputs)
        return results

    def _is_unchanged(self, handle: Value) -> bool:
        return handle not in self.made_here and handle not in self._written

    def _sees(self, value: Value) -> bool:
        return value in self.made_here or (self._outer is not None and self._outer._sees(value))

    def _keep_to_this_scope(self, node: Node) -> None:
        if node.blocks or any(value.is_opaque for value in node.inputs):
            for value in node.outputs:
                forget_foreign_sizes(value, self._sees)

    def _take_stated_shapes(self, node: Node) -> None:
        for value, shape in zip(node.outputs, self._stated.get(node.name, ()), strict=False):
            if value.shape.is_compatible_with(shape) and not value.shape.is_subtype_of(shape):
                value.narrow(shape)
                node.is_checked = True

    def _read_compiled(self, node: Node) -> list[Value]:
        """Reads a compiled call as a block, to keep XLA's own kernels and random streams."""
        callee = graphs.function_graph(node.op, "f", [value.shape for value in node.inputs])
        block = self._read_block(callee, node.inputs, [], node)
        node.blocks = [block]
        results = list(node.outputs)
        for index, (output, result) in enumerate(zip(node.outputs, block.outputs, strict=True)):
            output.learn(result.known_shape)
            # A function also returns its inputs and their shapes, for its gradient. Those need no
            # call.
            if is_small_constant(result):
                results[index] = folded(output.source, result.constant)
            elif (
                result.sizes is not None
                and not result.node
                and all(map(self._sees, result.measured_on))
            ) or result in node.inputs:
                results[index] = result
            else:
                node.carried.append(index)
        block.outputs = [block.outputs[index] for index in node.carried]
        self._keep_to_this_scope(node)
        self._take_stated_shapes(node)
        return results

    def _learn_from_callee(self, node: Node) -> None:
        """Takes the shapes of a call's results from its function, as the call lacks them."""
        if not all(value.is_static for value in node.outputs):
            callee = graphs.function_graph(node.op, "f", [value.shape for value in node.inputs])
            results = self._read_block(callee, node.inputs, [], node).outputs
            for output, result in zip(node.outputs, results, strict=True):
                output.narrow(result.shape)

    def _read_branches(self, node: Node) -> None:
        names = graphs.called_names(node.op)
        for index, name in enumerate(names):
            operands = [v.in_branch(node.inputs[0], index, len(names)) for v in node.inputs[1:]]
            branch = graphs.named_graph(node.op.graph, name, [value.shape for value in operands])
            node.blocks.append(self._read_block(branch, operands, [], node))
        for output, *results in zip(node.outputs, *(b.outputs for b in node.blocks), strict=True):
            items = [own.item for own in results]
            if all(own.item or is_empty(own) for own in results):
                output.item = functools.reduce(either_item, items)
            either = results[0].like()
            for other in results[1:]:
                either.widen(other)
            output.contents = either.contents
            output.learn(either.known_shape)
            if any(items):
                output.by_branch = tuple(
                    Value(output.source, output.shape, node, item=own.item, contents=own.contents)
                    for own in results
                )
        node.outputs += [view for output in node.outputs for view in output.by_branch]
        self._keep_to_this_scope(node)

    def _read_loop(self, node: Node) -> list[Value]:
        """Finds what is known about the loop's state in every iteration.

        It starts from the initial state, and reads the body again with less known each time, until
        an iteration preserves all that is assumed.
        """
        for state, start in zip(node.outputs, node.inputs, strict=True):
            state.learn(None if start.rank is None else start.dims)
            state.item, state.contents = start.item, start.contents
        shapes: list[tf.TensorShape] = []
        while True:
            before = list(map(_facts, node.outputs))
            if shapes != (shapes := [state.shape for state in node.outputs]):
                graph = graphs.function_graph(node.op, "body", shapes)
            node.carried = _changed_inputs(graph)
            body = self._read_iteration(node, graph)
            body.outputs = [body.outputs[index] for index in node.carried]
            for index, given, result in zip(node.carried, body.inputs, body.outputs, strict=True):
                state = node.outputs[index]
                state.item = state.item if is_only_change("PopBack", given, result) else None
                state.widen(result)
                state.narrow(state.source.shape)
            self._keep_to_this_scope(node)
            if before == list(map(_facts, node.outputs)):
                break
        node.blocks = [
            self._read_iteration(node, graphs.function_graph(node.op, "cond", shapes)),
            body,
        ]
        for index, *ends in zip(node.carried, body.inputs, body.outputs, strict=True):
            node.outputs[index].item = item_after_loop(node.inputs[index], *ends)
        return [
            output if index in node.carried else node.inputs[index]
            for index, output in enumerate(node.outputs)
        ]

    def _read_iteration(self, loop: Node, graph: tf.Graph) -> Program:
        """Reads a loop's condition or body, assuming of the state what the loop's outputs say."""
        parameters = {i: loop.outputs[i].like(graph.inputs[i]) for i in loop.carried}
        arguments = [parameters.get(i, value) for i, value in enumerate(loop.inputs)]
        return self._read_block(graph, arguments, list(parameters.values()), loop)

    def _read_block(
        self, graph: tf.Graph, arguments: list[Value], parameters: list[Value], node: Node
    ) -> Program:
        reader = _Reader(outer=self)
        reader.made_here.update(parameters)
        reader._written = {node.inputs[index] for index in graphs.written_inputs(node.op)}
        # A handle that an op returns could be any variable.
        if any(handle.node for handle in reader._written):
            reader._written.update(node.inputs)
        return Program(parameters, reader.nodes, reader.read(graph, arguments, f"{node.name}/"))


def _facts(value: Value) -> object:
    return value.known_shape, value.contents, value.item


def _changed_inputs(body: tf.Graph) -> list[int]:
    pairs = enumerate(zip(body.inputs, body.outputs, strict=True))
    return [index for index, (before, after) in pairs if _behind_identities(after) is not before]


def _behind_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
