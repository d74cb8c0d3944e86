"""Gives a program the devices of its side, whichever it asks for."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any
from unittest import mock

import tensorflow as tf

from gpu_matrix.cell import frames
from multi_gpu import devices
from multi_gpu.compat import keras
from multi_gpu.model import wrapper

_SETTINGS = (
    "set_visible_devices",
    "set_logical_device_configuration",
    "experimental.set_visible_devices",
    "experimental.set_memory_growth",
    "experimental.set_virtual_device_configuration",
    "threading.set_inter_op_parallelism_threads",
    "threading.set_intra_op_parallelism_threads",
)
_LISTINGS = ("list_physical_devices", "list_logical_devices", "get_visible_devices")
_Mirrored = tf.distribute.MirroredStrategy


def impose(
    count: int, keeps_strategy: bool, note: Callable[[str], None], patches: ExitStack
) -> None:
    """The program's strategy, and its own calls of `to_multi_gpu`, get `count` devices."""

    def patch(path: str, replace: Callable[[Any], Any]) -> None:
        *owners, name = path.split(".")
        owner = reduce(getattr, owners, tf)
        patches.enter_context(mock.patch.object(owner, name, replace(getattr(owner, name))))

    class LeftOut:
        def __new__(cls, *_: Any, **__: Any) -> tf.distribute.Strategy:
            note("The script's tf.distribute strategy was left out.")
            return tf.distribute.get_strategy()

    class Mirrored(_Mirrored):  # type: ignore[misc,valid-type]
        def __init__(self, _: Any = None, cross_device_ops: Any = None, **__: Any) -> None:
            # NCCL and the other ways to add up across devices need GPUs.
            usable = isinstance(cross_device_ops, tf.distribute.CrossDeviceOps)
            usable = usable and not devices.is_simulated()
            super().__init__(devices.select_devices(count), cross_device_ops if usable else None)

    for setting in _SETTINGS:
        patch(f"config.{setting}", lambda _: lambda *_, **__: None)
    for listing in _LISTINGS if devices.is_simulated() and count > 1 else ():
        for prefix in ("config", "config.experimental"):
            patch(f"{prefix}.{listing}", lambda original: partial(_listed, original, count))
    patch("distribute.OneDeviceStrategy", lambda _: LeftOut)
    # On one machine, these all compute what MirroredStrategy does.
    for name in ("Mirrored", "MultiWorkerMirrored", "experimental.CentralStorage"):
        patch(f"distribute.{name}Strategy", lambda _: Mirrored if keeps_strategy else LeftOut)
    chosen = mock.patch.object(wrapper, "select_devices", lambda _: devices.select_devices(count))
    patches.enter_context(chosen)


def has_strategy(model: keras.Model) -> bool:
    """Whether the model was built in the scope of a strategy."""
    return isinstance(model.distribute_strategy, _Mirrored)


def _listed(original: Callable[..., list[Any]], count: int, device_type: str | None = None) -> Any:
    """Many programs make their strategy only if they see several GPUs."""
    if device_type == "GPU" and frames.is_the_users(sys._getframe(1)):
        return [tf.config.LogicalDevice(f"/device:CPU:{at}", "GPU") for at in range(count)]
    return original(device_type)
