"""Tells whether variables share their memory. The host knows that without asking a device."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from multi_gpu.compat import graphs


def sharing_check(pairs: Sequence[tuple[tf.Tensor, tf.Variable]]) -> Callable[[], bool]:
    """A function that says whether each handle's variable shares its memory with its partner."""

    def require_sharing() -> None:
        for handle, partner in pairs:
            with tf.device(handle.device):
                own, other = (
                    tf.raw_ops.ReadVariableOp(resource=each, dtype=partner.dtype)
                    for each in (handle, partner.handle)
                )
                # Ordering the checks would make one device wait for another.
                graphs.run_independently(_require_inside(own, other))

    function = tf.function(require_sharing, autograph=False).get_concrete_function()

    def is_shared() -> bool:
        try:
            # The usual executor would log each failure as a warning.
            with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
                function()
        except tf.errors.InvalidArgumentError:
            return False
        return True

    return is_shared


def _require_inside(inner: tf.Tensor, outer: tf.Tensor) -> tf.Operation:
    """Adds the one op that compares addresses. It starts no kernel on a GPU.

    It fails unless the memory of its other operands, at least two, lies in that of the first.
    """
    attrs = {
        "T": AttrValue(type=outer.dtype.as_datatype_enum),
        "N": AttrValue(i=2),
        "shape": AttrValue(shape=tf.TensorShape([0]).as_proto()),
        "sa_name": AttrValue(s=b""),
        "id": AttrValue(i=0),
    }
    return outer.graph._create_op_internal(
        "_ScopedAllocatorConcat", [outer, inner, inner], attrs=attrs, name="inside"
    )
