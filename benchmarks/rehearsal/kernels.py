"""What TensorFlow's CUDA build would make of a traced step: its kernels, and its layouts."""

import functools
import math
from collections import defaultdict

import tensorflow as tf
from tensorflow.core.protobuf.device_properties_pb2 import DeviceProperties, NamedDevice
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.grappler import cluster, tf_optimizer

from multi_gpu.compat import graphs, xla
from multi_gpu.partition.emit.launches import size_of

from .tasks import LAUNCH, UNFUSED
from .tracing import gpu_names

# The GPU kernels of these ops raise UnimplementedError under op determinism, always or at times.
_REFUSING = """AdjustContrast AdjustContrastv2 Bincount DenseBincount CropAndResizeGradBoxes
    CropAndResizeGradImage Dilation2DBackpropFilter Dilation2DBackpropInput
    FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient FusedBatchNormGrad
    FusedBatchNormGradV2 FusedBatchNormGradV3 MaxPoolGradWithArgmax ResizeNearestNeighborGrad
    SparseTensorDenseMatMul Svd Timestamp UnsortedSegmentProd"""
REFUSE_DETERMINISM = frozenset(_REFUSING.split())


@functools.cache
def _registry():
    if not tf.test.is_built_with_cuda():
        raise RuntimeError("The rehearsal needs TensorFlow's CUDA build: use `nox -s rehearse`.")
    found = defaultdict(list)
    for kernel in kernels.get_all_registered_kernels().kernel:
        if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label:
            found[kernel.op].append(kernel)
    return {op: sorted(own, key=lambda k: k.device_type != "GPU") for op, own in found.items()}


def gpu_kernel(node):
    return next((kernel for kernel in _registry().get(node.op, ()) if xla.fits(kernel, node)), None)


def missing_kernels(tasks):
    """The kinds of op that would fall back to the host."""
    on_gpus = (task for task in tasks if task.device is not None and task.kind == UNFUSED)
    return {task.node.op for task in on_gpus if gpu_kernel(task.node) is None}


def _in_host_memory(task, side, index):
    """Whether a task has one of its tensors in host memory. `side` is input_arg or output_arg."""
    node = task.node
    if task.device is None or task.kind == LAUNCH:
        return task.device is None
    names = []
    for argument in getattr(op_def_registry.get(node.op), side):
        count = node.attr[argument.number_attr].i if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        names += [argument.name] * count
    kernel = gpu_kernel(node)
    return kernel is None or names[index] in kernel.host_memory_arg


def copies_to_host(tasks):
    """Each tensor that goes from a GPU to the host, with the type of an op that needs it there."""
    copies = {}
    for task in tasks:
        for index, given in enumerate(task.inputs):
            if given.index is None or "Const" in given.task.node.op or task.node.op == "_Retval":
                continue
            is_there = _in_host_memory(given.task, "output_arg", given.index)
            if not is_there and _in_host_memory(task, "input_arg", index):
                copies[given] = task.node.op
    return copies


def transposed_bytes(graph, devices):
    """What the first GPU transposes once Grappler has chosen layouts for an A100."""
    names = gpu_names(devices)
    versions = {"architecture": "8.0", "cuda": "12000", "cudnn": "9000"}
    machine = [
        NamedDevice(name=name, properties=DeviceProperties(type="GPU", environment=versions))
        for name in names
    ]
    host = names[0].replace("GPU", "CPU")
    machine.append(NamedDevice(name=host, properties=DeviceProperties(type="CPU")))
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph.as_graph_def(add_shapes=True))
    for node in meta_graph.graph_def.node:
        node.device = host if "CPU" in node.device else node.device or names[0]
    ends = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    meta_graph.collection_def["train_op"].node_list.value.extend(op.name for op in ends)
    config = tf.compat.v1.ConfigProto()
    rewrites = config.graph_options.rewrite_options
    rewrites.memory_optimization = rewrites.NO_MEM_OPT
    result = tf_optimizer.OptimizeGraph(
        config, meta_graph, cluster=cluster.Cluster(devices=machine)
    )
    tensors = graphs.inferred_tensors(result)

    def size(node):
        found = tensors[node.name][0]
        dims = [dim.size for dim in found.shape.dim]
        if found.shape.unknown_rank or min(dims, default=0) < 0:
            # Grappler loses some shapes that the traced graph knows, such as a padded image's.
            return size_of(graph.get_tensor_by_name(":".join([*node.input[0].split(":"), "0"][:2])))
        return math.prod(dims) * tf.as_dtype(found.dtype).size

    return sum(size(n) for n in result.node if n.op == "Transpose" and n.device == names[0])
