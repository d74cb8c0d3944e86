"""TensorFlow's collective ops for any dtype, and for bytes, between the workers."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from multi_gpu.compat.collectives import run_unordered

HOST = "/device:CPU:0"
_CHUNK_BYTES = 64 << 20  # Bytes go in chunks, as gRPC cannot carry 2 GiB at once.
_KEYS_PER_GROUP = 100_000_000
_POWERS_OF_TWO = [2**power for power in range(31)]

# The collective kernels take only five dtypes; the others travel as one of those.
_WIDENED = (tf.bool, tf.int8, tf.uint8, tf.int16, tf.uint16)
_REINTERPRETED = {
    tf.bfloat16: tf.float16,
    tf.uint32: tf.int32,
    tf.uint64: tf.int64,
    tf.complex64: tf.float32,
    tf.complex128: tf.float64,
}


class Group:
    """A channel between all the workers. Each must make the same calls on it in the same order."""

    def __init__(self, number: int, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._group_key = 1000 + number
        # Transfers are matched by instance key alone, so no two groups may share one.
        self._fresh_keys = itertools.count((number + 1) * _KEYS_PER_GROUP)
        self._reused_keys: dict[tuple[str, int], int] = {}

    def all_gather(self, tensor: tf.Tensor) -> tf.Tensor:
        dtype = tensor.dtype
        with tf.device(HOST):
            stacked = tf.expand_dims(tensor, 0)
            if tensor.shape.num_elements() == 0:
                return tf.concat([stacked] * self._size, 0)
            if dtype in _WIDENED:
                return tf.cast(self.all_gather(tf.cast(tensor, tf.int32)), dtype)
            if dtype in _REINTERPRETED:
                carried = tf.bitcast(tensor, _REINTERPRETED[dtype])
                return tf.bitcast(self.all_gather(carried), dtype)
            if tensor.shape.is_fully_defined():
                gathered = self._gather(stacked, next(self._fresh_keys))
            else:
                gathered = self._gather_any_shape(tensor)
        gathered.set_shape(tf.TensorShape([self._size]).concatenate(tensor.shape))
        return gathered

    def _gather_any_shape(self, tensor: tf.Tensor) -> tf.Tensor:
        """Gathers a tensor whose shape is known only when the graph runs.

        An instance key serves only one shape, so the tensor is padded to a power of two, and each
        power has a key of its own.
        """
        first, *_ = (next(self._fresh_keys) for _ in _POWERS_OF_TWO)
        size = tf.size(tensor)
        power = tf.searchsorted(_POWERS_OF_TWO, [size])[0]
        padded = tf.pad(tf.reshape(tensor, [1, -1]), [[0, 0], [0, 2**power - size]])
        shape = tf.concat([[self._size], tf.shape(tensor)], 0)
        return tf.reshape(self._gather(padded, first + power)[:, :size], shape)

    def from_chief(self, tensor: tf.Tensor) -> tf.Tensor:
        """The chief's `tensor`. Sizes that are open may differ between the workers."""
        if tensor.dtype == tf.string:
            return self._text_from_chief(tensor)
        if tensor.shape.is_fully_defined():
            return self.all_gather(tensor)[0]
        with tf.device(HOST):
            shape = self.from_chief(tf.shape(tensor))
            size = tf.reduce_prod(shape)
            own = tf.reshape(tensor, [-1])[:size]
            filled = tf.concat([own, tf.zeros([size - tf.size(own)], own.dtype)], 0)
            chiefs = tf.reshape(self.all_gather(filled)[0], shape)
        chiefs.set_shape(tensor.shape)
        return chiefs

    def _text_from_chief(self, text: tf.Tensor) -> tf.Tensor:
        with tf.device(HOST):
            codes = self.from_chief(tf.io.decode_raw(tf.io.serialize_tensor(text), tf.uint8))
            # TensorFlow has no inverse of decode_raw, so each byte is looked up as a character.
            characters = tf.gather([bytes([code]) for code in range(256)], tf.cast(codes, tf.int32))
            chiefs = tf.io.parse_tensor(tf.strings.reduce_join(characters), tf.string)
        chiefs.set_shape(text.shape)
        return chiefs

    def all_reduce(self, tensor: tf.Tensor) -> tf.Tensor:
        with tf.device(HOST):
            if tensor.shape.num_elements() == 0:
                return tensor
            if tensor.dtype in _WIDENED or tensor.dtype in _REINTERPRETED:
                return tf.reduce_sum(self.all_gather(tensor), axis=0)
            return self._sum(tensor, "auto")

    def all_reduce_by_nccl(self, tensor: tf.Tensor, after: Sequence[tf.Tensor]) -> tf.Tensor:
        """Sums on the tensor's own GPU. NCCL hangs unless all workers keep to one order."""
        with tf.device(tensor.device), tf.control_dependencies(list(after)):
            return self._sum(tensor, "nccl")

    def _sum(self, tensor: tf.Tensor, method: str) -> tf.Tensor:
        total = tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            merge_op="Add",
            final_op="Id",
            ordering_token=[],
            communication_hint=method,
            **self._keys(next(self._fresh_keys)),
        )
        run_unordered(total)
        total.set_shape(tensor.shape)
        return total

    def gather_bytes(self, data: bytes, width: int) -> list[bytes]:
        """Every worker's `data`, padded with zero bytes to at least `width`."""
        words = _as_words(data, width)
        with tf.device(HOST):
            gathered = self._gather(words[None], self._reused_key("gather", words.size))
        return [row.tobytes() for row in gathered.numpy()]

    def broadcast_bytes(self, data: bytes, length: int) -> bytes:
        """The chief's `data`, whose `length` all the workers know."""
        chunks = []
        for start in range(0, length, _CHUNK_BYTES):
            width = min(_CHUNK_BYTES, length - start)
            words = _as_words(data[start : start + width], width)
            keys = self._keys(self._reused_key("broadcast", words.size))
            with tf.device(HOST):
                if self._rank == 0:
                    chunk = tf.raw_ops.CollectiveBcastSendV2(input=words, **keys)
                else:
                    chunk = tf.raw_ops.CollectiveBcastRecvV2(shape=words.shape, T=tf.int64, **keys)
            chunks.append(chunk.numpy().tobytes()[:width])
        return b"".join(chunks)

    def _gather(self, tensor: tf.Tensor, instance_key: int) -> tf.Tensor:
        gathered = tf.raw_ops.CollectiveGatherV2(
            input=tensor, ordering_token=[], **self._keys(instance_key)
        )
        run_unordered(gathered)
        return gathered

    def _keys(self, instance_key: int) -> dict[str, int]:
        # timeout_seconds is left out, as it makes TensorFlow keep a sleeping thread for each op.
        return {
            "group_size": self._size,
            "group_key": self._group_key,
            "instance_key": instance_key,
        }

    def _reused_key(self, kind: str, words: int) -> int:
        """One key for each size, as a new key costs a round trip and memory that is never freed."""
        if (kind, words) not in self._reused_keys:
            self._reused_keys[kind, words] = next(self._fresh_keys)
        return self._reused_keys[kind, words]


def _as_words(data: bytes, width: int) -> np.ndarray:
    return np.frombuffer(data.ljust(-(-width // 64) * 64, b"\0"), np.int64)
