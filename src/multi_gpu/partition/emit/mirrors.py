"""*Mirrors* are copies of frozen variables that stay on the devices from one step to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.devices import local_name
from multi_gpu.partition.emit.xla import compile_with_xla
from multi_gpu.sharding import Sharding


@dataclass
class _Mirrored:
    handle: tf.Tensor
    # This is the value that the copies hold. It shares the variable's memory until that is written.
    sent: tf.Variable
    copies: dict[str, tf.Variable] = field(default_factory=dict)

    def is_stale(self) -> tf.Tensor:
        dtype = self.sent.dtype
        with tf.device(self.handle.device):
            now, before = _read(self.handle, dtype), _read(self.sent.handle, dtype)
            if dtype.size > 1:
                # Bits are compared, since NaN differs from itself. A GPU would compare int32 on
                # the host.
                now, before = tf.bitcast(now, tf.int16), tf.bitcast(before, tf.int16)
            return tf.reduce_any(now != before)

    def send(self) -> None:
        value = _read(self.handle, self.sent.dtype)
        for variable in (*self.copies.values(), self.sent):
            variable.assign(value)


class Mirrors:
    """Any code may write a variable between steps, so each is compared with its last sent value."""

    def __init__(self) -> None:
        self._mirrored: dict[int, _Mirrored] = {}
        self._find_stale: Callable[[], tf.Tensor] | None = None

    def read(self, handle: tf.Tensor, dtype: tf.DType, device: str) -> tf.Tensor | None:
        """A read of the device's copy of a variable, or None if the variable itself is there."""
        if local_name(handle.device) == local_name(device):
            return None
        with tf.init_scope(), tf.device(handle.device):
            if id(handle) not in self._mirrored:
                sent = graphs.eager_variable(_read(handle, dtype), handle.device)
                self._mirrored[id(handle)] = _Mirrored(handle, sent)
                self._find_stale = None
            mirrored = self._mirrored[id(handle)]
            if device not in mirrored.copies:
                mirrored.copies[device] = graphs.eager_variable(mirrored.sent, device)
        return _read(mirrored.copies[device].handle, dtype)

    def refresh(self, sharding: Sharding, xla: bool) -> None:
        """Sends the variables that have changed. Call it before each step.

        The host waits for the comparison, as TensorFlow has no other way to tell it of a write.
        """
        if find_stale := self.comparison(sharding, xla):
            for each, is_stale in zip(self._mirrored.values(), find_stale().numpy(), strict=True):
                if is_stale:
                    each.send()

    def comparison(self, sharding: Sharding, xla: bool) -> Callable[[], tf.Tensor] | None:
        """A function that says which variables have changed, or None if none is mirrored."""

        def find_stale() -> tf.Tensor:
            with tf.device(sharding.devices[0]):
                stale = tf.stack([each.is_stale() for each in self._mirrored.values()])
            return compile_with_xla([stale], sharding)[0] if xla else stale

        if self._mirrored and self._find_stale is None:
            self._find_stale = tf.function(find_stale, autograph=False)
        return self._find_stale


def _read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
