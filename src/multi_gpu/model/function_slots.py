"""A wrapped model's `train_function`, `test_function` and `predict_function`.

Whoever makes these, Keras or the user, runs as on the plain model. Only Keras's own function is
swapped for a divided one, as it is assigned, so that whatever is built around it is divided too.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from multi_gpu.compat import keras, step_functions
from multi_gpu.compat.types import Nest
from multi_gpu.model import own_rows
from multi_gpu.model.generating import divided_generate
from multi_gpu.model.steps import StepFunction
from multi_gpu.model.tracing import batch_rows, warn_unsplit
from multi_gpu.model.variables import place_variables, share_chief_state
from multi_gpu.sharding import Sharding

Function = Callable[..., Any]


@dataclass
class _Slot:
    function: Function
    # Keras replaces one of these two objects whenever the function is out of date.
    plain_function: Function | None
    compilation: object


class FunctionSlots:
    def __init__(self, model: keras.Model, sharding: Sharding) -> None:
        self._model = model
        self.sharding = sharding
        self._slots: dict[str, _Slot] = {}
        self.last_batch_rows: int | None = None
        self.uses = 0
        """The count of divided steps and calls, which shows whether a user's code ran any."""
        self.generate_function_for = functools.lru_cache(maxsize=1)(
            functools.partial(divided_generate, model, sharding, self.note_use)
        )

    def note_use(self) -> None:
        self.uses += 1

    def get(self, kind: str) -> Function | None:
        model, slot = self._model, self._slots.get(kind)
        plain = getattr(model, f"{kind}_function")
        if (
            slot
            and slot.plain_function is plain
            and slot.compilation is step_functions.compilation(model)
        ):
            return slot.function
        self._slots.pop(kind, None)
        if step_functions.is_assigned(model, kind, plain) or (
            plain is not None and not step_functions.has_own(model, f"make_{kind}_function")
        ):
            self.put(kind, plain)
            return self._slots[kind].function
        return None

    def put(self, kind: str, function: Function | None) -> None:
        model = self._model
        if function is None:
            self._slots.pop(kind, None)
            setattr(model, f"{kind}_function", None)
            return
        if step_functions.is_stock_function(model, kind, function):
            function = self._divided(kind)
        elif not isinstance(function, StepFunction | _OwnFunction):
            function = _OwnFunction(function, kind, self)
        plain = getattr(model, f"{kind}_function")
        self._slots[kind] = _Slot(function, plain, step_functions.compilation(model))

    def _divided(self, kind: str) -> StepFunction:
        place_variables(self._model, self.sharding)  # The plain model may have made more variables.
        share_chief_state(self._model, self.sharding)
        with step_functions.stock_function_in_place(self._model, kind):
            return StepFunction(self._model, kind, self.sharding, self._note_batch)

    def _note_batch(self, batch: Nest) -> None:
        self.note_use()
        rows, parts = batch_rows(batch), self.sharding.workers if self.sharding.own_rows else 1
        self.last_batch_rows = rows and rows * parts


class _OwnFunction:
    """Wraps a step function of the user's, and warns if its first call is not divided."""

    def __init__(self, function: Function, kind: str, slots: FunctionSlots) -> None:
        self.__wrapped__ = function
        self._kind = kind
        self._slots: FunctionSlots | None = slots

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (slots := self._slots) is None:
            return self.__wrapped__(*args, **kwargs)
        before = slots.uses
        results = self.__wrapped__(*args, **kwargs)
        self._slots = None
        if slots.uses == before:
            name = f"{self._kind}_function"
            own_rows.refuse(slots.sharding, f"the model's own {name}")
            warn_unsplit(
                slots.sharding,
                f"The model's own {name} runs the plain model, so one device does the work. Build "
                f"it around the wrapped model's {name}, outside any tf.function.",
            )
        return results

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)
