"""*Mirrors* are copies of frozen variables that stay on the devices from one step to the next.

Any code may write a variable between steps, and TensorFlow tells nobody. But it never writes to
memory that something else holds, and gives the variable new memory instead. So we hold the value
that we last sent, and a variable that still has that memory has not been written.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.compat.buffers import sharing_check
from multi_gpu.devices import local_name


@dataclass
class _Mirrored:
    handle: tf.Tensor
    sent: tf.Variable
    copies: dict[str, tf.Variable] = field(default_factory=dict)

    @functools.cached_property
    def is_current(self) -> Callable[[], bool]:
        return sharing_check([(self.handle, self.sent)])

    def send(self) -> None:
        with tf.device(self.handle.device):
            # After a sparse read or write, a variable would give each reader new memory.
            tf.raw_ops.DisableCopyOnRead(resource=self.handle)
            value = _read(self.handle, self.sent.dtype)
        for variable in (*self.copies.values(), self.sent):
            variable.assign(value)


class Mirrors:
    def __init__(self) -> None:
        self._mirrored: dict[int, _Mirrored] = {}
        self._all_are_current: Callable[[], bool] | None = None
        self._last_written: list[_Mirrored] = []

    def read(self, handle: tf.Tensor, dtype: tf.DType, device: str) -> tf.Tensor | None:
        """A read of the device's copy of a variable, or None if the variable itself is there."""
        if local_name(handle.device) == local_name(device):
            return None
        with tf.init_scope(), tf.device(handle.device):
            if id(handle) not in self._mirrored:
                sent = graphs.eager_variable(_read(handle, dtype), handle.device)
                self._mirrored[id(handle)] = _Mirrored(handle, sent)
                self._all_are_current = None
            mirrored = self._mirrored[id(handle)]
            if device not in mirrored.copies:
                mirrored.copies[device] = graphs.eager_variable(mirrored.sent, device)
        return _read(mirrored.copies[device].handle, dtype)

    def refresh(self) -> None:
        """Sends the variables that have been written. Call it before each step."""
        if not self._mirrored:
            return
        mirrored = self._mirrored.values()
        if self._all_are_current is None:
            self._all_are_current = sharing_check([(each.handle, each.sent) for each in mirrored])
        # A callback may write one variable in every step. Trying it first saves searching them all.
        self._last_written = _send_written(self._last_written)
        if not self._all_are_current():
            self._last_written += _send_written(mirrored)


def _send_written(candidates: Iterable[_Mirrored]) -> list[_Mirrored]:
    written = [each for each in candidates if not each.is_current()]
    for each in written:
        each.send()
    return written


def _read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
