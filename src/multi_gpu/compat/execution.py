"""Access to TensorFlow below its public API: variables by handle, single ops and function calls."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import func_graph, op_callbacks, op_def_registry, ops

Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
FuncGraph = func_graph.FuncGraph
RUN_METHOD = "_call_flat"
"""The method of `ConcreteFunction` that every run of a graph passes through."""
CHECKPOINT_METHOD = "_write"
"""The method of `tf.train.Checkpoint` that every write passes through."""

add_op_callback = op_callbacks.add_op_callback
remove_op_callback = op_callbacks.remove_op_callback


def view(tensor: Any) -> np.ndarray:
    """A tensor's values without a copy. NumPy has no bfloat16, so that becomes float32."""
    array = np.asarray(tensor._numpy())
    return array.astype(np.float32) if tensor.dtype == tf.bfloat16 else array


def handles_of(variable: tf.Variable) -> list[tf.Tensor]:
    """One handle, or under a strategy one for each replica."""
    parts = variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]
    return [part.handle for part in parts]


def replica_parts(value: Any) -> Sequence[Any]:
    """Each replica's part of a distributed value or of its spec. Anything else is one part."""
    if type(value).__name__ == "PerReplicaSpec":
        return value._value_specs
    return value.values if type(value).__name__ == "PerReplica" else [value]


def is_from_a_saved_model(function: Any) -> bool:
    """Whether it is one of the functions that `tf.saved_model.load` makes."""
    return function.graph.name.startswith(("restored_function_body", "signature_wrapper"))


def held_dtype(handle: tf.Tensor) -> tf.DType | None:
    """The type of a variable's value. It is None for a table, an iterator or any other resource."""
    held = getattr(getattr(handle, "_handle_data", None), "shape_and_type", None)
    return tf.as_dtype(held[0].dtype) if handle.dtype == tf.resource and held else None


def read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The variable copies its buffer before it next changes, so reading copies nothing."""
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def write(handle: tf.Tensor, value: tf.Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def empty_variable_like(handle: tf.Tensor) -> tf.Tensor:
    """The handle of a new variable of the same type and device, without a value or a shape."""
    with tf.device(handle.device):
        name = context.anonymous_name()
        return tf.raw_ops.VarHandleOp(
            dtype=held_dtype(handle), shape=tf.TensorShape(None), shared_name=name
        )


def run_op(name: str, inputs: Sequence[tf.Tensor], attributes: Sequence[Any], count: int) -> Any:
    """Runs an op at once. In `attributes`, names and values alternate, and None is the default."""
    pairs = zip(attributes[::2], attributes[1::2], strict=True)
    given = tuple(part for pair in pairs if pair[1] is not None for part in pair)
    return execute.quick_execute(name, count, list(inputs), given, context.context()) or ()


def is_random_op(name: str) -> bool:
    return any(word in name for word in ("Random", "Multinomial", "TruncatedNormal"))


def is_stateful_op(name: str) -> bool:
    """A call of a function has no definition, and does not count."""
    definition = op_def_registry.get(name)
    return definition is not None and definition.is_stateful


def op_types(graph: tf.Graph) -> set[str]:
    """The kinds of op in a graph and in the functions that it calls."""
    called = graph._functions.values()  # TensorFlow 2.12 has no `cached_definition`.
    bodies = ((getattr(f, "cached_definition", None) or f.definition).node_def for f in called)
    return {op.type for op in graph.get_operations()} | {n.op for body in bodies for n in body}


def variables_of(function: Any) -> list[tf.Variable]:
    """Those that still exist. A loaded SavedModel's function can outlive its variables' objects."""
    return [each for each in (ref() for ref in function.graph._weak_variables) if each is not None]


def is_tracing() -> bool:
    """Whether this thread is tracing a function, even if it has stepped out into `init_scope`."""
    return any(graph.building_function for graph in ops._default_graph_stack.stack)


def from_inside_out(graph: tf.Graph | None) -> Iterator[tf.Graph]:
    """A graph, and then each graph around it."""
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def enclosing_graphs() -> Iterator[tf.Graph]:
    """The graph that is being traced, and then those of the functions around it."""
    around = from_inside_out(tf.compat.v1.get_default_graph())
    return (graph for graph in around if isinstance(graph, FuncGraph))


def is_control_flow(graph: tf.Graph) -> bool:
    """AutoGraph turns a `for` over a dataset into a scan with a function of this name."""
    return bool(graph.is_control_flow_graph) or graph.name.endswith("_scan_body")


def is_side_graph(graph: tf.Graph) -> bool:
    """Whether the graph only serves to infer shapes, or belongs to an input pipeline."""
    is_pipeline = graph.name.startswith("Dataset_") and not is_control_flow(graph)
    return is_pipeline or "scratch_graph" in graph.name


def replica_number() -> int | None:
    """The replica that a strategy runs in this thread, or None in any other thread."""
    return getattr(threading.current_thread(), "replica_id", None)


def pipeline_parts(dataset: tf.data.Dataset) -> Iterator[tuple[str, set[str]]]:
    """The class of each stage of an input pipeline, with the kinds of op in its functions."""
    pending = [dataset]
    while pending:
        stage = pending.pop()
        pending += stage._inputs()
        graphs = (wrapper.function.graph for wrapper in stage._functions())
        yield type(stage).__name__, {kind for graph in graphs for kind in op_types(graph)}
