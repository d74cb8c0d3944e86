"""Divides keras-hub's `generate`, as one loop over the tokens that uses all the devices."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from multi_gpu.compat import calls, keras
from multi_gpu.compat.types import Nest
from multi_gpu.model.steps import Step
from multi_gpu.model.tracing import as_tensors
from multi_gpu.sharding import Sharding


class _GenerateStep(Step):
    """A step whose batch is the arguments of `generate_step`."""

    uses_autograph = True

    def _plain_step(self, batch: Nest) -> Nest:
        args, kwargs = batch
        return self._model.generate_step(*args, **kwargs)


def divided_generate(
    model: keras.Model, sharding: Sharding, on_use: Callable[[], None], plain: Any
) -> Any:
    """The divided function if `plain` is a graph of `generate_step`, and otherwise `plain`.

    With several workers it is never divided, since one may generate without the others.
    """
    source = getattr(plain, "python_function", None)
    if source != getattr(model, "generate_step", 0) or sharding.cluster:
        return plain
    step = _GenerateStep(model, "generate", sharding, calls.wants_xla(model))

    def divided(*args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return plain(*args, **kwargs)
        on_use()
        return step(as_tensors((args, kwargs)))

    return divided
