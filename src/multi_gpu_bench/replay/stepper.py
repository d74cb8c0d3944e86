"""Running one probed training step from a given state, as often as needed."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.compat import backing_variable, build_optimizer, calls, keras, probing
from multi_gpu_bench.cell.inventory import Inventory, VariableEntry
from multi_gpu_bench.cell.pairing import LayerFacts, VariableFacts
from multi_gpu_bench.replay.hooks import Hooks
from multi_gpu_bench.replay.probes import Trace, keep_control_edges, to_array
from multi_gpu_bench.replay.sites import INPUT_DATA, LOSS, ReplayError, Site, Stage, Values

Snapshot = list[tuple[tf.Variable, np.ndarray]]

_EPSILONS = {tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}
_FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True)
class Subject:
    """What a cell trains.

    `batches(n)` gives the training batches without end. With n above 0 it gives them as they
    would be under another seed. `wrap` makes the model that the cell would call `fit` on.
    """

    model: Any
    batches: Callable[[int], Iterator[Any]]
    wrap: Callable[[Any], Any] | None = None


class Stepper:
    def __init__(
        self,
        subject: Subject,
        first_batch: Any,
        their_layers: Sequence[LayerFacts] | None = None,
        their_variables: Sequence[VariableFacts] = (),
        their_keys: Container[str] | None = None,
    ) -> None:
        self._plain = subject.model
        _build(self._plain, first_batch)
        self.inventory = Inventory(self._plain, their_layers, their_variables)
        self._hooks = Hooks(self.inventory, their_keys)
        self._model = subject.wrap(self._plain) if subject.wrap else self._plain
        self._eager = bool(self._plain.run_eagerly)
        self._compiled: dict[str, tuple[Callable[[Any], Any], Trace]] = {}
        self._used: dict[int, tf.Variable] = {}
        self._trace = Trace(None, {}, their_keys)

    def prepare(self, batch: Any) -> None:
        """Trace the step for batches of this shape, without running it."""
        if self._eager:
            build_optimizer(self._plain)
            self._note_used(map(backing_variable, self._plain.variables))
        else:
            signature = _signature(batch)
            if signature not in self._compiled:
                self._compiled[signature] = self._compile(batch)
            self._trace = self._compiled[signature][1]
        self.inventory.find_slots()

    def run(self, batch: Any, offers: Values | None = None) -> Values:
        """Take one step, and give every site's value as this cell computed it."""
        self.prepare(batch)
        self._plain.reset_metrics()
        if self._eager:
            self._hooks.offers = offers or {}
            logs = self._plain.train_step(batch)  # the wrapper, too, runs this on one device
            self._trace = self._take_trace()
            self.inventory.find_slots()
        else:
            for probe in self._trace.probes:
                probe.offer((offers or {}).get(probe.site.key))
            with keep_control_edges():
                logs = self._compiled[_signature(batch)][0](batch)
        metrics = {
            f"metric {name}": to_array(tf.convert_to_tensor(value))
            for name, value in (logs.items() if isinstance(logs, dict) else ())
            if tf.is_tensor(value)
        }
        probed = {probe.site.key: probe.read() for probe in self._trace.probes}
        return batch_values(batch) | probed | self.state() | metrics

    def sites(self, values: Values) -> list[Site]:
        """The sites of the step that gave `values`, in the order of the step's work."""
        batch = [key for key in values if key.startswith("batch ")]
        metrics = [key for key in values if key.startswith("metric ")]
        variables = [self._variable_site(entry) for entry in self.inventory.variables]
        return [
            *(
                Site(key, Stage.BATCH, f"tensor {key[6:]} of the batch", [INPUT_DATA])
                for key in batch
            ),
            *(probe.site for probe in self._trace.probes),
            *sorted(variables, key=lambda site: site.stage is Stage.STATE),
            *(Site(key, Stage.METRIC, f"logged {key[7:]}", [key], [LOSS]) for key in metrics),
        ]

    def state(self) -> Values:
        return {entry.facts.key: to_array(entry.variable) for entry in self.inventory.variables}

    def load(self, state: Values) -> None:
        for entry in self.inventory.variables:
            if entry.facts.key in state:
                _assign(entry.variable, state[entry.facts.key])

    def snapshot(self, but: Container[str]) -> Snapshot:
        """Every variable that the step uses, Keras's or not, except those with a key in `but`."""
        known = self.inventory.variables
        skipped = {id(entry.variable) for entry in known if entry.facts.key in but}
        variables = self._used | {id(entry.variable): entry.variable for entry in known}
        return [(v, to_array(v)) for identity, v in variables.items() if identity not in skipped]

    def restore(self, snapshot: Snapshot, reseed: np.random.Generator | None = None) -> None:
        """With `reseed`, the next step draws other random numbers than it did before."""
        known = {id(entry.variable) for entry in self.inventory.slots}
        for variable, value in snapshot:
            if reseed and id(variable) not in known and _is_seed(variable):
                value = reseed.integers(2**30, size=value.shape)
            _assign(variable, value)

    def step_bytes(self, batch: Any) -> int:
        """The size of what `run` gives, as far as tracing tells."""
        self.prepare(batch)
        stored = batch_values(batch) | self.state()
        return sum(probe.bytes for probe in self._trace.probes) + sum(
            value.nbytes for value in stored.values()
        )

    @property
    def epsilon(self) -> float:
        """The relative spacing of the coarsest numbers that the step computes with."""
        dtypes = {probe.dtype for probe in self._trace.probes}
        dtypes |= {tf.as_dtype(e.layer.compute_dtype or "float32") for e in self.inventory.layers}
        on_gpu = tf.config.list_logical_devices("GPU")
        if on_gpu and tf.config.experimental.tensor_float_32_execution_enabled():
            dtypes.add(tf.float16)  # TF32 keeps as many digits
        # Even a float64 model has float32 rates and constants.
        return max(_EPSILONS.get(dtype, _FLOAT32_EPSILON) for dtype in dtypes)

    def _compile(self, batch: Any) -> tuple[Callable[[Any], Any], Trace]:
        if self._model is self._plain:
            function = tf.function(
                probing.transparent_to_autograph(lambda data: self._plain.train_step(data)),
                autograph=calls.STEPS_USE_AUTOGRAPH,
                jit_compile=calls.wants_xla(self._plain),
            )
        else:
            # A new one for each shape, so that raw random ops start over as the plain ones do.
            function = self._model.make_train_function(force=True).step().function
        concrete = function.get_concrete_function(batch)
        trace = self._take_trace()
        self._note_used([*concrete.variables, *getattr(trace.graph, "variables", ())])
        return function, trace

    def _take_trace(self) -> Trace:
        trace, self._hooks.last_trace = self._hooks.last_trace, None
        if trace is None:
            raise ReplayError("The model was trained without a call to its own train_step.")
        return trace

    def _note_used(self, variables: Iterable[tf.Variable]) -> None:
        for variable in variables:
            if variable.dtype.is_numeric and variable.shape.is_fully_defined():  # not a probe's
                self._used[id(variable)] = variable

    def _variable_site(self, entry: VariableEntry) -> Site:
        facts = entry.facts
        if not facts.trainable:
            return Site(facts.key, Stage.STATE, facts.label, [facts.maker])
        makers = [
            label
            for key, (label, _) in self.inventory.optimizers.items()
            if any(slot.facts.group == f"{key} for {facts.key}" for slot in self.inventory.slots)
        ] or [label for label, _ in self.inventory.optimizers.values()]
        if facts.key in self._trace.without_gradient or not makers:
            makers = [facts.maker]
        return Site(facts.key, Stage.UPDATE, f"update of {facts.label}", makers)


def batch_values(batch: Any) -> Values:
    return {f"batch {at}": to_array(leaf) for at, leaf in enumerate(_leaves(batch))}


def recorded_batch(values: Values, like: Any) -> Any:
    """The batch in `values`, in the structure and types of this cell's own."""
    ours = _leaves(like)
    theirs = [value for key, value in values.items() if key.startswith("batch ")]
    if len(ours) != len(theirs):
        raise ReplayError(
            f"A batch has {len(theirs)} tensors in the first cell and {len(ours)} in the second, "
            "so the two do not train on the same kind of data."
        )
    leaves = [
        tf.constant(value.astype(object if leaf.dtype == tf.string else leaf.dtype.as_numpy_dtype))
        for leaf, value in zip(ours, theirs, strict=True)
    ]
    supply = iter(leaves)
    flat = tf.nest.flatten(like, expand_composites=True)
    filled = [None if leaf is None else next(supply) for leaf in flat]
    return tf.nest.pack_sequence_as(like, filled, expand_composites=True)


def first_rows(batch: Any, rows: int | None) -> Any:
    if rows is None:
        return batch
    return tf.nest.map_structure(lambda part: None if part is None else part[:rows], batch)


def _leaves(batch: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(batch, expand_composites=True) if leaf is not None]


def _signature(batch: Any) -> str:
    return repr([(leaf.dtype.name, tuple(leaf.shape)) for leaf in _leaves(batch)])


def _build(model: Any, batch: Any) -> None:
    """Make the weights of a model that only makes them in its first step."""
    if all(layer.built for layer in probing.sublayers(model)) and model.weights:
        return
    if type(model).call is keras.Model.call:
        tf.function(model.train_step).get_concrete_function(batch)
    else:
        model(keras.utils.unpack_x_y_sample_weight(batch)[0])


def _is_seed(variable: tf.Variable) -> bool:
    """Keras's seed generators keep two integers, and TensorFlow's two or three."""
    return variable.dtype.is_integer and tuple(variable.shape) in ((2,), (3,))


def _assign(variable: tf.Variable, value: np.ndarray) -> None:
    variable.assign(value.reshape(variable.shape).astype(variable.dtype.as_numpy_dtype))
