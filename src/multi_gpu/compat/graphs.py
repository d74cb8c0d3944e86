"""Reads and builds graphs through TensorFlow's private API."""

import copy
import hashlib
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.eager import context, record
from tensorflow.python.framework import function as old_functions
from tensorflow.python.framework import function_def_to_graph, op_def_registry
from tensorflow.python.grappler.item import Item
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from multi_gpu.compat.derivatives import keep_differentiable, pass_on_variables
from multi_gpu.compat.execution import from_inside_out, is_stateful_op, run_op
from multi_gpu.compat.types import (
    ConcreteFunction,
    FunctionDef,
    GraphDef,
    NodeDef,
    TensorProperties,
)

# TensorFlow calls `tf.switch_case` stateless even if it draws random numbers, and so also any op
# that holds one. These op types must therefore be searched for state.
_CALLED_STATELESS = ("StatelessCase", "StatelessIf", "StatelessWhile", "PartitionedCall")
_FUNCTION_ATTRS = ("f", "cond", "body", "then_branch", "else_branch", "branches")
# These attributes describe an op's place in its old graph, so a copy must not have them.
_STALE_ATTRS = ("_class", "_output_shapes", "_gradient_op_type", "_handle_shapes", "_handle_dtypes")
# These op types appear only in the per-device graphs of a running function.
ARGUMENT_OP = "_Arg"
TRANSFER_OPS = ("_Send", "_Recv")

tape_is_recording: Callable[[], bool] = record.could_possibly_record
unrecorded: Callable[[], AbstractContextManager[None]] = record.stop_recording
"""A context in which no gradient tape sees the ops."""


def is_stateful(op: tf.Operation) -> bool:
    if op.type not in _CALLED_STATELESS:
        return bool(op._is_stateful)
    return any(is_stateful_op(inner.op) for inner in definitions_within(op))


def ops_in_order(graph: tf.Graph) -> list[tf.Operation]:
    """The ops in program order, with each after its inputs.

    The order of creation will not do, because taking a loop's gradient gives the loop newer inputs.
    """
    ordered: dict[tf.Operation, None] = {}

    def place(op: tf.Operation) -> None:
        if op not in ordered:
            for tensor in op.inputs:
                place(tensor.op)
            ordered[op] = None

    for op in graph.get_operations():
        place(op)
    return list(ordered)


def _function(graph: tf.Graph, name: str) -> Any:
    for each in from_inside_out(graph):
        if (function := each._get_function(name)) is not None:
            return function
    raise LookupError(f"The traced graph calls {name}, which it does not define.")


def definition(graph: tf.Graph, name: str) -> FunctionDef:
    return _function(graph, name).cached_definition


def definitions(graph: tf.Graph) -> Iterator[FunctionDef]:
    """All the functions that `graph` could call."""
    for each in from_inside_out(graph):
        yield from (function.cached_definition for function in each._functions.values())


def written_inputs(op: tf.Operation) -> list[int]:
    """The indices of the inputs that are variables which a loop, branch or call may write."""
    attrs = op.node_def.attr
    read = (
        attrs["_read_only_resource_inputs"].list.i if "_read_only_resource_inputs" in attrs else ()
    )
    return [at for at, t in enumerate(op.inputs) if t.dtype == tf.resource and at not in read]


def can_be_inlined(call: tf.Operation) -> bool:
    return not _flags(call.graph, call.get_attr("f").name) & {"_XlaMustCompile", "_noinline"}


def is_compiled(call: tf.Operation) -> bool:
    """Whether the function has `jit_compile=True`."""
    return "_XlaMustCompile" in _flags(call.graph, call.get_attr("f").name)


def _flags(graph: tf.Graph, name: str) -> set[str]:
    """The boolean attributes that are set on a function."""
    return {key for key, value in definition(graph, name).attr.items() if value.b}


def function_graph(op: tf.Operation, attr: str, shapes: Sequence[tf.TensorShape]) -> tf.Graph:
    """The graph of a function that `op` calls, with shapes inferred from those of its inputs."""
    return named_graph(op.graph, op.get_attr(attr).name, shapes)


def named_graph(graph: tf.Graph, name: str, shapes: Sequence[tf.TensorShape]) -> tf.Graph:
    function = definition(graph, name)
    with graph.as_default():
        try:
            return function_def_to_graph.function_def_to_graph(function, input_shapes=shapes)
        except ValueError:  # A branch that is never taken with these shapes may not accept them.
            return function_def_to_graph.function_def_to_graph(function)


def _called_names(node: NodeDef) -> list[str]:
    """The names of a call's function, a loop's condition and body, or the branches in order."""
    values = [node.attr[name] for name in _FUNCTION_ATTRS if name in node.attr]
    return [func.name for value in values for func in (value.func, *value.list.func) if func.name]


def called_names(op: tf.Operation) -> list[str]:
    return _called_names(op.node_def)


def called_graphs(op: tf.Operation) -> list[tf.Graph]:
    functions = [definition(op.graph, name) for name in called_names(op)]
    with op.graph.as_default():
        return list(map(function_def_to_graph.function_def_to_graph, functions))


def definitions_within(
    op: tf.Operation, through: Container[str] | None = None
) -> Iterator[NodeDef]:
    """The NodeDefs of `op` and of all ops inside it, except for those in compiled functions.

    With `through`, only ops of those types are looked into.
    """
    pending = [op.node_def]
    while pending:
        yield (node := pending.pop())
        for name in _called_names(node) if through is None or node.op in through else ():
            if "_XlaMustCompile" not in _flags(op.graph, name):
                pending += definition(op.graph, name).node_def


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor], name: str) -> list[tf.Tensor]:
    """Add an op like `op`, on other inputs, to the current graph."""
    graph = tf.compat.v1.get_default_graph()
    attrs = _attributes(op)
    kind = _add_callees(op.graph, op.type, attrs.values())
    dtypes = [output.dtype for output in op.outputs]
    added = graph._create_op_internal(kind, list(inputs), dtypes, attrs=attrs, name=name)
    pass_on_variables(op.outputs, added.outputs)
    keep_differentiable(added)
    return list(added.outputs)


def _attributes(op: tf.Operation) -> dict[str, AttrValue]:
    return {key: value for key, value in op.node_def.attr.items() if key not in _STALE_ATTRS}


def attributes_key(op: tf.Operation) -> Hashable:
    return frozenset((key, value.SerializeToString()) for key, value in _attributes(op).items())


def add_op(kind: str, inputs: Sequence[tf.Tensor], name: str, **attrs: Any) -> tf.Tensor:
    """Add an op with one output, at a third of the cost of `tf.raw_ops`."""
    values = {key: _attribute(value) for key, value in attrs.items()}
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(kind, list(inputs), attrs=values, name=name).outputs[0]


def _attribute(value: tf.DType | tf.TensorShape) -> AttrValue:
    is_type = isinstance(value, tf.DType)
    return AttrValue(type=value.as_datatype_enum) if is_type else AttrValue(shape=value.as_proto())


def _add_callees(source: tf.Graph, kind: str, attrs: Iterable[AttrValue]) -> str:
    """Add what an op calls to the current graph, renaming it in `attrs`. Returns the op's type."""
    for func in (func for value in attrs for func in (value.func, *value.list.func) if func.name):
        func.name = _add_function(source, func.name)
    # The type of an old-style call is the name of its function.
    return kind if op_def_registry.get(kind) else _add_function(source, kind)


def _add_function(source: tf.Graph, name: str) -> str:
    function = _function(source, name)
    is_old_style = isinstance(function, old_functions._DefinedFunction)
    if is_old_style and not (function.grad_func_name or function.python_grad_func):
        # The name of an old-style function, such as `tf.nn.ctc_loss`'s, is a hash that omits the
        # shapes. TensorFlow keeps the first function of each name, so a later batch would get the
        # first one's shapes.
        renamed = copy.deepcopy(function.cached_definition)
        for node in renamed.node_def:
            node.op = _add_callees(source, node.op, node.attr.values())
        digest = hashlib.sha256(renamed.SerializeToString(deterministic=True)).hexdigest()
        renamed.signature.name = f"{name}_{digest[:8]}"
        function = old_functions._from_definition(renamed)
    tf.compat.v1.get_default_graph()._add_function_recursive(function)
    return str(function.cached_definition.signature.name)


def stand_in(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """A placeholder for `tensor`, with what is known of the variable or list behind it."""
    placeholder = tf.raw_ops.Placeholder(dtype=tensor.dtype, shape=shape)
    handle_data_util.copy_handle_data(tensor, placeholder)
    return placeholder


def evaluate(op: tf.Operation, operands: Sequence[Any]) -> list[Any] | None:
    """What `op` gives for constant operands, or None if it cannot be run at once."""
    if any(operand is None for operand in operands):
        return None
    attrs = []
    for name, value in op.node_def.attr.items():
        if value.func.name:
            return None
        if not name.startswith("_"):
            attrs += [name, op.get_attr(name)]
    with context.eager_mode(), tf.device("CPU:0"):
        inputs = [tf.constant(x, like.dtype) for x, like in zip(operands, op.inputs, strict=True)]
        try:
            outputs = run_op(op.type, inputs, attrs, len(op.outputs))
        except tf.errors.OpError:  # The op may be in a branch that is never taken.
            return None
        return [np.asarray(output.numpy()) for output in outputs]


def eager_variable(initial: Any, device: str | None = None, name: str | None = None) -> tf.Variable:
    """Makes a variable outside the current trace, which would refuse or repeat its creation."""
    with tf.init_scope(), tf.device(device):
        return resource_variable_ops.ResourceVariable(
            tf.identity(initial), trainable=False, name=name
        )


def capture(function: ConcreteFunction) -> list[tf.Tensor]:
    """Bring what a concrete function has captured, variables mostly, into the current graph."""
    graph = tf.compat.v1.get_default_graph()
    for variable in function.graph.variables:
        graph.watch_variable(variable)
    return [graph.capture(tensor) for tensor in function.captured_inputs]


def run_independently(op: tf.Operation) -> None:
    """Has `op` always run, but unordered among stateful ops, as ordered collectives deadlock."""
    op.graph.experimental_acd_manager.run_independently(op)


def runs_independently(op: tf.Operation) -> bool:
    return "_independent_side_effects" in op.node_def.attr


@contextmanager
def stateless_blocks() -> Iterator[None]:
    """Skips TensorFlow's slow search for stateful ops in the loops and branches made here."""
    graph = tf.compat.v1.get_default_graph()
    usual, graph._add_control_dependencies = graph._add_control_dependencies, False
    try:
        yield
    finally:
        graph._add_control_dependencies = usual


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def inferred_tensors(graph: GraphDef) -> dict[str, list[TensorProperties]]:
    """The type and shape of each node's outputs in an optimised GraphDef, as Grappler sees them."""
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph)
    meta_graph.collection_def["train_op"].node_list.value.extend(node.name for node in graph.node)
    return dict(Item(meta_graph).GetOpProperties())


def bodies_of(
    node: NodeDef, shapes: Sequence[tf.TensorShape], graph: GraphDef
) -> Iterator[tf.Graph]:
    """The functions that a node of an optimised GraphDef calls, on inputs of these shapes."""
    names = _called_names(node)
    for function in graph.library.function if names else ():
        if function.signature.name in names:
            # A branch takes the op's last inputs, without the condition that comes first.
            given = shapes[len(shapes) - len(function.signature.input_arg) :]
            with tf.Graph().as_default():
                tf.import_graph_def(tf.compat.v1.GraphDef(library=_library_of(function, graph)))
                body = function_def_to_graph.function_def_to_graph(function, input_shapes=given)
            yield body


def _library_of(function: FunctionDef, graph: GraphDef) -> Any:
    """The graph's library if the function calls others, and else None, as importing it is slow."""
    calls = (_called_names(node) or not op_def_registry.get(node.op) for node in function.node_def)
    return graph.library if any(calls) else None


@contextmanager
def executed_graphs() -> Iterator[list[Any]]:
    """Collect each function that runs in the block, with its optimised per-device graphs."""
    functions: list[Any] = []
    context.enable_run_metadata()
    context.export_run_metadata()  # This drops what earlier functions left behind.
    try:
        yield functions
        functions.extend(context.export_run_metadata().function_graphs)
    finally:
        context.disable_run_metadata()


def recapture(function: ConcreteFunction, index: int, tensor: tf.Tensor) -> None:
    """Replace one of the tensors that a concrete function has captured."""
    function._captured_inputs[index] = tensor


def pack_outputs(function: ConcreteFunction, tensors: Sequence[tf.Tensor]) -> Any:
    """`tensors` in the structure that a concrete function returns."""
    remaining = iter(tensors)
    leaves = tf.nest.flatten(function.structured_outputs, expand_composites=True)
    filled = [None if leaf is None else next(remaining) for leaf in leaves]
    return tf.nest.pack_sequence_as(function.structured_outputs, filled, expand_composites=True)
