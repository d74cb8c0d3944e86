"""What the workers of one job do together."""

import functools
import hashlib
import json
import os
import random
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.cluster.collectives import HOST, Group
from multi_gpu.cluster.config import ClusterConfig
from multi_gpu.cluster.errors import ClusterError
from multi_gpu.cluster.watchdog import Watchdog
from multi_gpu.compat.collectives import global_seed

_HEADER = struct.Struct("<Q32s")  # A header holds a message's length and SHA-256.
_DIFFERENCES_SHOWN = 8


class Cluster:
    """The workers of one job. Each must make the same calls in the same order."""

    def __init__(self, config: ClusterConfig) -> None:
        self.rank = config.rank
        self.size = len(config.workers)
        self.is_chief = config.rank == 0
        self._workers = config.workers
        groups = (Group(number, self.rank, self.size) for number in range(4))
        self._steps, self._messages, heartbeat, self._gpus = groups
        self.watchdog = Watchdog(config, heartbeat)

    def all_gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """Stacks every worker's `tensor` by rank, bit for bit. The shapes must be equal."""
        return self._steps.all_gather(tensor)

    def from_chief(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._steps.from_chief(tensor)

    def join_rows(self, part: tf.Tensor) -> tf.Tensor:
        with tf.device(HOST):
            return tf.concat(tf.unstack(self.all_gather(part)), 0)

    def all_reduce(self, tensor: tf.Tensor, after: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        """Sums every worker's `tensor`, in an order that depends on the number of workers.

        A tensor on a GPU is summed by NCCL, after the earlier sums in `after` have finished.
        """
        on_gpu = tf.DeviceSpec.from_string(tensor.device).device_type == "GPU"
        if on_gpu and tensor.dtype in (tf.float32, tf.float64) and self.each_has_its_own_gpu:
            return self._gpus.all_reduce_by_nccl(tensor, after)
        return self._steps.all_reduce(tensor)

    @functools.cached_property
    def each_has_its_own_gpu(self) -> bool:
        """Whether NCCL can be used. It refuses two workers on one card."""
        first = tf.config.get_visible_devices("GPU")[0].name
        with tf.init_scope():
            mine = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {first}"
            return len(set(self.exchange("the first GPU", mine))) == self.size

    def guard(self) -> AbstractContextManager[None]:
        """Wraps code that runs collectives: a lost peer then raises ClusterError in time."""
        return self.watchdog.guard()

    def exchange(self, what: str, value: Any) -> list[Any]:
        """Every worker's JSON `value`, by rank. Equal values cost one collective of 64 bytes."""
        message = json.dumps([what, value], sort_keys=True).encode()
        header = _HEADER.pack(len(message), hashlib.sha256(message).digest())
        with self.guard():
            headers = self._messages.gather_bytes(header, _HEADER.size)
            if len(set(headers)) == 1:
                messages = [message] * self.size
            else:
                longest = max(_HEADER.unpack_from(other)[0] for other in headers)
                messages = self._messages.gather_bytes(message, longest)
        topics, values = zip(*(json.loads(m.rstrip(b"\0")) for m in messages), strict=True)
        if len(set(topics)) > 1:
            raise ClusterError(
                "The workers are out of step. Each must make the same calls on the wrapped "
                f"model, but they have come to different things: {self.by_worker(topics)}."
            )
        return list(values)

    def agree(self, what: str, description: Mapping[str, str]) -> None:
        """Raises on every worker, and names the differences, unless all descriptions are equal."""
        descriptions = self.exchange(what, dict(description))
        differences = []
        for key in dict.fromkeys(key for other in descriptions for key in other):
            values = [other.get(key, "nothing") for other in descriptions]
            if any(value != values[0] for value in values):
                differences.append(f"\n  {key}: {self.by_worker(values)}")
        if differences:
            hidden = len(differences) - _DIFFERENCES_SHOWN
            raise ClusterError(
                f"The workers disagree on {what}:{''.join(differences[:_DIFFERENCES_SHOWN])}"
                + (f"\n  and {hidden} more" if hidden > 0 else "")
            )

    def bytes_from_chief(self, what: str, data: bytes) -> bytes:
        """The chief's `data`, on every worker."""
        length = self.exchange(what, len(data))[0]
        with self.guard():
            return self._messages.broadcast_bytes(data if self.is_chief else b"", length)

    def copy_from_chief(self, variables: Sequence[tf.Variable]) -> int:
        """Gives each variable the chief's value, and returns how many differed."""
        self.agree(
            "the variables", {f"variable {i}": type_and_shape(v) for i, v in enumerate(variables)}
        )
        prints = self.exchange("the variables' values", [fingerprint(v) for v in variables])
        differing = [v for v, *found in zip(variables, *prints, strict=True) if len(set(found)) > 1]
        for variable in differing:
            variable.assign(self.send_from_chief(tf.convert_to_tensor(variable)))
        return len(differing)

    def share_random_state(self) -> None:
        """Gives every worker the chief's global generators, so an unseeded script draws alike."""
        name, keys, *rest = np.random.get_state()
        mine = {
            "python": random.getstate(),
            "numpy": [name, np.asarray(keys).tolist(), *rest],
            "seed": global_seed(),
            "spare seed": random.SystemRandom().getrandbits(31),
        }
        chiefs = self.exchange("the random state", mine)[0]
        version, state, gauss = chiefs["python"]
        random.setstate((version, tuple(state), gauss))
        np.random.set_state(tuple(chiefs["numpy"]))
        if chiefs["seed"] is None:
            tf.random.set_seed(chiefs["spare seed"])
        elif chiefs["seed"] != mine["seed"]:
            tf.random.set_seed(chiefs["seed"])

    def send_from_chief(self, tensor: tf.Tensor) -> tf.Tensor:
        """The chief's value of an eager tensor. Unlike `from_chief`, it sends no other's."""
        if tensor.dtype == tf.string:
            data = self.bytes_from_chief("a tensor", tf.io.serialize_tensor(tensor).numpy())
            return tf.io.parse_tensor(data, tf.string)
        array = np.asarray(tensor)
        with self.guard():
            data = self._messages.broadcast_bytes(array.tobytes(), array.nbytes)
        return tf.constant(np.frombuffer(data, array.dtype).reshape(array.shape))

    def by_worker(self, values: Sequence[object]) -> str:
        """Lists each distinct value, with the first worker that has it."""
        texts = [str(value) for value in values]
        return "; ".join(
            f"{self._workers[texts.index(text)]} has {text}" for text in dict.fromkeys(texts)
        )


def type_and_shape(tensor: tf.Tensor | tf.Variable) -> str:
    return f"{tensor.dtype.name}{list(tensor.shape)}"


def fingerprint(tensor: tf.Tensor | tf.Variable) -> str:
    with tf.device(HOST):
        return tf.fingerprint(tf.expand_dims(tensor, 0)).numpy().tobytes().hex()
