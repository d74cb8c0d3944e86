"""Tries NCCL when a model is wrapped. In a step, a broken one would fail obscurely or hang."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import tensorflow as tf

from multi_gpu.devices import gpus_share_a_card
from multi_gpu.errors import DeviceError
from multi_gpu.partition.emit.all_reduce import all_reduce
from multi_gpu.sharding import Sharding

PATIENCE_SECONDS = 30
_TERM = np.arange(1024, dtype="float32")
_INSTALL = "Install NCCL with `pip install 'tensorflow[and-cuda]'`, which needs Linux"
_CONNECT = (
    "Run with NCCL_DEBUG=INFO for NCCL's own report. NCCL_P2P_DISABLE=1 avoids a faulty link "
    "between GPUs, NCCL_SOCKET_IFNAME picks the network between nodes, and a container needs "
    "--shm-size=1g"
)


def require_nccl(sharding: Sharding) -> None:
    """Raises `DeviceError` if steps would use NCCL, and it cannot add up a small tensor."""
    if sharding.device_type != "GPU" or sharding.fixed_shards:
        return
    if (cluster := sharding.cluster) and cluster.size > 1:
        if cluster.each_has_its_own_gpu:
            [term] = _terms_on(sharding.devices[:1])
            _require_sums(lambda: [cluster.all_reduce(term)], cluster.size, sharding.count)
    elif len(sharding.devices) > 1 and not gpus_share_a_card():
        require_all_reduce(sharding.devices)


@functools.cache
def require_all_reduce(devices: tuple[str, ...]) -> None:
    _terms_on(devices)  # A GPU can be slow to start, which is no fault of NCCL's.
    add_up = tf.function(lambda: all_reduce(_terms_on(devices)), autograph=False)
    _require_sums(add_up, len(devices), len(devices))


def _terms_on(devices: tuple[str, ...]) -> list[tf.Tensor]:
    terms = []
    for device in devices:
        with tf.device(device):
            terms.append(tf.identity(_TERM))
    return terms


def _require_sums(add_up: Callable[[], list[tf.Tensor]], terms: int, shards: int) -> None:
    totals: Future[list[np.ndarray]] = Future()

    def attempt() -> None:
        try:
            totals.set_result([total.numpy() for total in add_up()])
        except Exception as error:
            totals.set_exception(error)

    # A call that hangs cannot be interrupted, so it gets a thread that may be left behind.
    threading.Thread(target=attempt, daemon=True).start()
    try:
        if all(np.array_equal(total, terms * _TERM) for total in totals.result(PATIENCE_SECONDS)):
            return
        cause, remedy = "it gave a wrong sum", _CONNECT
    except TimeoutError:
        cause, remedy = f"it gave no answer within {PATIENCE_SECONDS} s", _CONNECT
    except tf.errors.OpError as error:
        is_missing = any(sign in error.message for sign in ("OpKernel", "libnccl", "load NCCL"))
        cause, remedy = error.message.strip(), _INSTALL if is_missing else _CONNECT
    raise DeviceError(
        f"NCCL, which adds up the GPUs' gradients, does not work: {cause}\n{remedy}. Or pass "
        f"shards={shards} to to_multi_gpu, which then does without NCCL."
    )
