"""The two ways to put a model on several devices."""

from collections.abc import Callable
from typing import Any

from multi_gpu.cluster import current_cluster
from multi_gpu.compat import keras, models, tested
from multi_gpu.devices import host_device, positive_count, select_devices
from multi_gpu.handles import unwrap
from multi_gpu.model.nccl_check import require_nccl
from multi_gpu.model.parallel_model import wrap
from multi_gpu.model.variables import place_variables, share_chief_state
from multi_gpu.sharding import Sharding


def to_multi_gpu(
    model: keras.Model,
    n_gpus: int = 2,
    shards: int | None = None,
    variables_on: str | None = None,
    own_rows: bool = False,
    chief_batches: bool = False,
) -> keras.Model:
    """A handle on `model` that trains it on `n_gpus` devices as it would train on one.

    Args:
        model: any Keras model. It shares its weights and compile state with the result, and still
            works alone. A wrapped model is wrapped anew.
        n_gpus: devices to use; with several workers, on each.
        shards: divide every batch into this many parts, whatever the number of devices. The
            weights are then bit-identical on 1 to `shards` devices.
        variables_on: "cpu" keeps the variables in host memory. With "all", each device keeps and
            updates a part of them.
        own_rows: on several workers, each gives `fit`, `evaluate` and `predict` only its part of
            every batch. The batch is these equal parts, in the order of the workers.
        chief_batches: on several workers, all use the chief's batches in `fit`, `evaluate` and
            `predict`, and ignore their own. Without it, batches that differ are an error.
    """
    models.require_model(model)
    if own_rows and chief_batches:
        raise ValueError("own_rows=True uses every worker's rows, so leave out chief_batches=True.")
    place = None if variables_on is None else str(variables_on).lower()
    if place not in (None, "cpu", "all"):
        raise ValueError(f'variables_on must be "cpu", "all" or None, not {variables_on!r}.')
    tested.warn_once_if_untested()
    model = unwrap(model)
    models.require_plain_variables(model)
    cluster = current_cluster()
    sharding = Sharding(
        devices=tuple(select_devices(n_gpus)),
        host=host_device(),
        fixed_shards=None if shards is None else positive_count(shards, "shards"),
        variables_on_host=place == "cpu",
        cluster=cluster,
        owners={} if place == "all" else None,
        own_rows=own_rows and cluster is not None and cluster.size > 1,
        chief_batches=chief_batches,
    )
    devices = len(sharding.devices) * sharding.workers
    if sharding.count < devices:
        raise ValueError(
            f"shards={shards} would leave some of the {devices} devices idle. Use at least "
            f"{devices} shards, or fewer devices."
        )
    place_variables(model, sharding)
    share_chief_state(model, sharding)
    require_nccl(sharding)
    return wrap(model, sharding)


def stateful_multi_gpu(
    inputs_generator: Callable[[int], Any],
    model_generator: Callable[[int], keras.Model],
    batch_size: int,
    gpus: int,
) -> keras.Model:
    """Build a stateful recurrent model for `batch_size` rows and put it on `gpus` devices.

    `inputs_generator(batch_size)` gives the `keras.Input`s and `model_generator(batch_size)` the
    model. The batch need not divide evenly. `to_multi_gpu` takes a stateful model as it is, too.
    """
    batch_size = positive_count(batch_size, "batch_size")
    inputs = inputs_generator(batch_size)
    model = model_generator(batch_size)
    if isinstance(model, keras.Model):
        model(inputs)  # This builds the model, or checks that the inputs fit it.
    return to_multi_gpu(model, gpus)
