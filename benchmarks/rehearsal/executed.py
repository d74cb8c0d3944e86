"""Has TensorFlow prepare a traced step on logical CPUs, to see the graph that it would execute.

The first CPU is the host, and each further one stands in for a GPU. Nothing is compiled or run.
"""

import contextlib
import functools
import itertools

import tensorflow as tf
from tensorflow.python.eager import context, execute

from multi_gpu.compat import graphs

MOST_GPUS = 8
_GPU_ONLY = ("Nccl", "Cudnn")
_ORIGINAL = "_stands_in_for"
_numbers = itertools.count()


@functools.cache
def add_logical_cpus():
    """Call this before TensorFlow starts."""
    parts = [tf.config.LogicalDeviceConfiguration()] * (1 + MOST_GPUS)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)


def stand_in_names(count):
    return [f"/job:localhost/replica:0/task:0/device:CPU:{index + 1}" for index in range(count)]


def executed_graph(function):
    """The GraphDef of a concrete function after Grappler, placement and clustering."""
    definition = type(function.function_def)()
    definition.CopyFrom(function.function_def)
    name = definition.signature.name = f"rehearsed_{next(_numbers)}"
    definition.signature.input_arg.add(name="never_given", type=tf.float32.as_datatype_enum)
    renamed = {}
    for node in definition.node_def:
        _move_to_cpu(node)
        if node.op.startswith(_GPU_ONLY):
            renamed |= _replace_kernel(node, function.graph.get_operation_by_name(node.name))
    for node in definition.node_def:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    context.context().add_function_def(definition)
    arguments = _unusable_arguments(definition, function)
    with graphs.executed_graphs() as prepared, _without_cpu_fusions():
        # TensorFlow prepares a function before it checks the types of the arguments.
        try:
            with tf.device(stand_in_names(1)[0]):
                execute.execute(name, len(function.outputs), arguments, None, context.context())
        except tf.errors.InvalidArgumentError as error:
            if "but is a string tensor" not in error.message:
                raise
        tf.identity(0.0)  # The next op that succeeds hands the graphs over.
    context.context().remove_function(name)
    graph = max((each.post_optimization_graph for each in prepared), key=lambda g: len(g.node))
    for node in graph.node:
        if _ORIGINAL in node.attr:
            node.MergeFromString(node.attr[_ORIGINAL].s)
    return graph


def _move_to_cpu(node):
    spec = tf.DeviceSpec.from_string(node.device)
    if spec.device_type == "GPU":
        node.device = stand_in_names(MOST_GPUS)[spec.device_index]


def _replace_kernel(node, op):
    """Makes an op that no CPU can run a PyFunc, and returns its outputs' new names."""
    original = type(node)(op=node.op, attr=node.attr).SerializeToString()
    node.op = "PyFunc"
    node.ClearField("attr")
    node.attr[_ORIGINAL].s = original
    node.attr["token"].s = node.name.encode()
    for attr, tensors in (("Tin", op.inputs), ("Tout", op.outputs)):
        node.attr[attr].list.type.extend(tensor.dtype.as_datatype_enum for tensor in tensors)
    outputs = enumerate(op.op_def.output_arg)
    return {f"{node.name}:{each.name}:0": f"{node.name}:output:{at}" for at, each in outputs}


def _unusable_arguments(definition, function):
    """Handles of variables that do not exist, each where it is used, and else the wrong type."""
    homes = {name: node.device for node in definition.node_def[::-1] for name in node.input}
    # MirroredStrategy has made its variables on the CPUs that stand in for GPUs.
    captures = zip(
        definition.signature.input_arg[-2::-1], function.captured_inputs[::-1], strict=False
    )
    homes |= {a.name: t.device for a, t in captures if t.device in stand_in_names(MOST_GPUS)}
    arguments = []
    for argument in definition.signature.input_arg:
        if argument.type == tf.resource:
            with tf.device(homes.get(argument.name) or stand_in_names(1)[0]):
                arguments.append(tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[]))
        else:
            with tf.device("CPU:0"):
                arguments.append(tf.constant("not a batch"))
    return arguments


@contextlib.contextmanager
def _without_cpu_fusions():
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": True})
