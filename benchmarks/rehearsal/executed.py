"""Has TensorFlow prepare a traced step on logical CPUs, to see the graph that it would execute.

The first CPU is the host, and each further one stands in for a GPU. Nothing is compiled or run.
"""

import contextlib
import functools
import itertools

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import handle_data_util

from multi_gpu.compat import graphs
from multi_gpu.compat.op_types import BRANCHES, LOOPS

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
    definition = _for_cpus(function.function_def, function.graph)
    definition.signature.input_arg.add(name="never_given", type=tf.float32.as_datatype_enum)
    name = definition.signature.name
    context.context().add_function_def(definition)
    arguments = _unusable_arguments(definition, function)
    with graphs.executed_graphs() as prepared, _without_cpu_fusions():
        tf.identity(0.0)  # An op that is new below would have its graph merged into the step's.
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


def _for_cpus(original, graph):
    """A copy of a function that logical CPUs accept. Its branches and loops are copied too."""
    definition = type(original)()
    definition.CopyFrom(original)
    definition.signature.name = f"rehearsed_{next(_numbers)}"
    renamed = {}
    for node in definition.node_def:
        spec = tf.DeviceSpec.from_string(node.device)
        if spec.device_type == "GPU":
            node.device = stand_in_names(MOST_GPUS)[spec.device_index]
        if node.op.startswith(_GPU_ONLY):
            renamed |= _replace_kernel(node)
        for value in node.attr.values() if node.op in (*BRANCHES, *LOOPS) else ():
            for block in (each for each in (value.func, *value.list.func) if each.name):
                inner = _for_cpus(graphs.definition(graph, block.name), graph)
                context.context().add_function_def(inner)
                block.name = inner.signature.name
    for node in definition.node_def:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    definition.ret.update({key: renamed.get(name, name) for key, name in definition.ret.items()})
    return definition


def _replace_kernel(node):
    """Makes an op that no CPU can run a PyFunc, and returns its outputs' new names."""
    original, signature = type(node)(op=node.op, attr=node.attr), op_def_registry.get(node.op)
    node.op = "PyFunc"
    node.ClearField("attr")
    node.attr[_ORIGINAL].s = original.SerializeToString()
    node.attr["token"].s = node.name.encode()
    for attr, arguments in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
        node.attr[attr].list.type.extend(
            a.type or original.attr[a.type_attr].type for a in arguments
        )
    outputs = enumerate(signature.output_arg)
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
    for argument, tensor in itertools.zip_longest(definition.signature.input_arg, function.inputs):
        if argument.type == tf.resource:
            [held] = handle_data_util.get_resource_handle_data(tensor).shape_and_type
            with tf.device(homes.get(argument.name) or stand_in_names(1)[0]):
                shape = tf.TensorShape(held.shape)
                arguments.append(tf.raw_ops.VarHandleOp(dtype=held.dtype, shape=shape))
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
