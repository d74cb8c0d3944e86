"""Runs one step of a wrapped model, watches it, and undoes it."""

import dataclasses

import numpy as np
import tensorflow as tf

from multi_gpu.compat import backing_variable, calls, graphs, keras
from multi_gpu.compat.introspection import is_compiled
from multi_gpu.compat.types import Nest
from multi_gpu.devices import is_simulated, local_name
from multi_gpu.diagnostics.placement.executed import Shapes, report_open_shapes, tally
from multi_gpu.diagnostics.placement.report import PlacementReport
from multi_gpu.diagnostics.snapshot import Snapshot
from multi_gpu.fit_data import Batch, as_the_step_gets, first_batch
from multi_gpu.handles import unwrap
from multi_gpu.model.parallel_model import ParallelModel, wrap
from multi_gpu.model.steps import Step
from multi_gpu.model.tracing import as_tensors, batch_rows

_MOST_ROWS = 2**16


def placement(
    parallel: keras.Model, x: Nest, y: Nest = None, *, sample_weight: Nest = None
) -> PlacementReport:
    """Run one training step on the batch `x`, `y`, and report what each device did.

    `x` may be anything that `fit` takes. A dataset or a generator gives its first batch.
    The model is left as it was. One that is not compiled is run under a gradient tape instead.
    """
    if not isinstance(parallel, ParallelModel):
        raise TypeError("placement takes the model that to_multi_gpu returned, not a plain one.")
    model, seen = unwrap(parallel), Shapes()
    sharding = dataclasses.replace(
        parallel.sharding, own_rows=False, on_graph=lambda: report_open_shapes(seen)
    )
    if model.run_eagerly:
        raise ValueError("With run_eagerly=True, one device does all the work; there is no graph.")
    batch = _as_fit_gives(model, Batch(x, y, sample_weight))
    rows = batch_rows(batch) or 1
    snapshot = Snapshot(model)
    try:
        # Only a function's first run shows its graphs, so these are traced anew.
        with graphs.executed_graphs() as functions:
            if is_compiled(model):
                Step(model, "train", sharding, calls.wants_xla(model))(batch)
            else:
                _differentiate(wrap(model, sharding), batch)
    finally:
        snapshot.restore()
    work = tally(functions, rows, seen)
    for shard in sharding.local(sharding.split(rows)):
        work[local_name(shard.device)].rows += shard.rows
    return PlacementReport(
        devices={device: work[device] for device in map(local_name, sharding.devices)},
        variables=_homes(model),
        gradient_bytes=sum(
            variable.shape.num_elements() * variable.dtype.size
            for variable in map(backing_variable, model.trainable_weights)
        ),
        simulated=is_simulated(),
    )


def _as_fit_gives(model: keras.Model, data: Batch) -> Nest:
    if not all(map(_is_array, tf.nest.flatten(data.x))):
        data = first_batch(model, data, batch_size=_MOST_ROWS)
    return as_tensors(as_the_step_gets(model, data))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) or bool(tf.is_tensor(leaf))


def _differentiate(parallel: keras.Model, batch: Nest) -> None:
    x, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
    with tf.GradientTape() as tape:
        outputs = tf.nest.flatten(parallel(x, training=True))
    tape.gradient([y for y in outputs if y.dtype.is_floating], parallel.trainable_weights)


def _homes(model: keras.Model) -> dict[str, str]:
    homes: dict[str, str] = {}
    for weight in model.weights:
        name = getattr(weight, "path", weight.name)
        unique = f"{name}#{len(homes)}" if name in homes else name
        homes[unique] = local_name(backing_variable(weight).device)
    return homes
