"""A model's own train, test and predict steps, run shard by shard."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from multi_gpu.cluster import Cluster
from multi_gpu.cluster.batches import check_own_rows, chiefs_batch, require_same_batch
from multi_gpu.compat import calls, graphs, grappler, keras, models
from multi_gpu.compat.signatures import PlainSignatures, Signature
from multi_gpu.compat.types import Batches, ConcreteFunction, Nest, NestSpec
from multi_gpu.model import own_rows
from multi_gpu.model.forward import plain_calls
from multi_gpu.model.open_batch import OpenShapes, leading_sizes, open_shapes_of
from multi_gpu.model.tracing import (
    Tracer,
    as_tensors,
    batch_rows,
    warn_unsplit,
    without_collecting_garbage,
)
from multi_gpu.model.variables import trace_and_place
from multi_gpu.partition import TracedFunction, partition
from multi_gpu.partition.emit.mirrors import Mirrors
from multi_gpu.partition.emit.step_emitter import StepEmitter
from multi_gpu.partition.emit.streams import Streams
from multi_gpu.partition.ir.layout import Plan
from multi_gpu.partition.plan.balance import Balance
from multi_gpu.sharding import Sharding


class _NeedsSizes(Exception):
    """Abandons a graph with open sizes, because more could be divided if they were known."""


class Step:
    """One graph of `train_step`, `test_step` or `predict_step`, divided for each batch size.

    It is traced with the signature `spec`, or else with each batch's own shapes.
    """

    uses_autograph = calls.STEPS_USE_AUTOGRAPH

    def __init__(
        self,
        model: keras.Model,
        kind: str,
        sharding: Sharding,
        xla: bool,
        spec: NestSpec = None,
        shapes: Iterator[int] | None = None,
        mirrors: Mirrors | None = None,
    ) -> None:
        if sharding.fixed_shards and not models.has_fixed_inputs(model):
            # Keras 3.16 fixes the sizes of the first batch that it meets and leaves later ones
            # open. The bits must not depend on which batch came first.
            sharding = dataclasses.replace(sharding, rounds_as_if_open=True)
        self._mirrors = mirrors or Mirrors()
        self._model = model
        self._kind = kind
        self._sharding = sharding
        self._spec = own_rows.whole_spec(spec, sharding.workers) if sharding.own_rows else spec
        self._tracer = Tracer(f"{kind}_step", sharding, xla, is_step=True, shapes=shapes)
        self._whole = tf.function(self._plain_step, autograph=self.uses_autograph)
        self.function = tf.function(self._sharded_step, autograph=False)
        self._given_spec = spec
        self._open: dict[OpenShapes, Callable[[Nest], Nest]] = {}

    def __call__(self, batch: Nest) -> Nest:
        if self._model.run_eagerly:
            own_rows.refuse(self._sharding, "a step under run_eagerly")
            warn_unsplit(
                self._sharding,
                "With run_eagerly=True there is no graph to divide, so one device does the work.",
            )
            with plain_calls():
                return self._plain_step(batch)
        self._mirrors.refresh()
        function = self._graph_for(batch)
        if not self._sharding.rounds_as_if_open:
            return function(batch)
        with grappler.arithmetic_as_written():
            return function(batch)

    def _graph_for(self, batch: Nest) -> Callable[[Nest], Nest]:
        spec = self._given_spec
        shapes = None if spec is None else open_shapes_of(batch, spec, self._sharding.count)
        if shapes is None:
            return self.function
        if shapes not in self._open:
            step = tf.function(lambda b: self._sharded_step(b, shapes, batch), autograph=False)
            try:
                self._open[shapes] = step.get_concrete_function(shapes.spec_of(batch))
            except _NeedsSizes:
                self._open[shapes] = self.function
        return self._open[shapes]

    def _divides_more_with_known_sizes(self, batch: Nest, plan: Plan) -> bool:
        """Whether a graph for this batch's exact shapes leaves fewer ops undivided than `plan`."""
        plans: list[Plan] = []

        def draft(given: Nest) -> None:
            traced = self._trace(given, None)
            plans.append(partition(traced, self._sharding, Streams(), xla=self._tracer.xla).plan)

        tf.function(draft, autograph=False).get_concrete_function(batch)
        return len(plans[0].unsplit) < len(plan.unsplit)

    def balance(self, batch: Nest) -> Balance:
        """How the work on this batch is shared. The step must not have been traced yet."""
        self.function.get_concrete_function(batch)
        return self._tracer.balance

    def _plain_step(self, batch: Nest) -> Nest:
        outputs = getattr(self._model, f"{self._kind}_step")(batch)
        calls.count_step(self._model, self._kind)
        return outputs

    def _trace(self, batch: Nest, open_shapes: OpenShapes | None) -> TracedFunction:
        if self._sharding.own_rows:
            batch = own_rows.with_whole_shapes(batch, self._sharding.workers)
        spec = batch if self._spec is None else self._spec
        trace = functools.partial(self._whole.get_concrete_function, spec)
        with plain_calls():
            source = trace_and_place(self._model, self._sharding, trace)
        leaves = tf.nest.flatten(_with_static_sparse_shapes(batch), expand_composites=True)
        arguments = [leaf for leaf in leaves if tf.is_tensor(leaf)]
        return TracedFunction(
            source,
            len(source.graph.inputs) - len(source.captured_inputs),
            lambda inputs: leading_sizes(batch, inputs) or [batch_rows(batch) or 1],
            arguments=arguments,
            equal_axes=open_shapes.equal_axes if open_shapes else (),
            retrace=functools.partial(self._trace_with_known_shapes, batch),
        )

    @without_collecting_garbage()
    def _sharded_step(
        self, batch: Nest, open_shapes: OpenShapes | None = None, example: Nest = None
    ) -> Nest:
        """With `open_shapes`, `example` is the real batch for which this graph is made."""
        traced = self._trace(batch, open_shapes)
        captured = graphs.capture(traced.function)
        # Only training keeps copies of frozen weights on the devices. Other steps write no weight,
        # so they would copy all of them, and take memory from training.
        keeps_copies = self._kind == "train" and not self._sharding.variables_on_host
        emitter = self._tracer.plan(traced, self._mirrors if keeps_copies else None)
        plan, program = emitter.plan, emitter.plan.program
        if open_shapes and plan.unsplit and self._divides_more_with_known_sizes(example, plan):
            raise _NeedsSizes
        self._tracer.adopt(emitter)
        if self._sharding.own_rows:
            assert isinstance(emitter, StepEmitter)
            parts = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
            for value, part in zip(program.inputs, parts, strict=False):
                emitter.feed_own_rows(value, part)
        else:
            self._tracer.feed(emitter, zip(program.inputs, traced.arguments, strict=False))
        others = program.inputs[traced.batch_inputs :]
        self._tracer.feed(emitter, zip(others, captured, strict=True))
        emitter.run(program.nodes)
        outputs = [emitter.whole(value) for value in program.outputs]
        return graphs.pack_outputs(traced.function, self._tracer.finish(emitter, outputs))

    def _trace_with_known_shapes(self, batch: Nest) -> ConcreteFunction | None:
        """The step traced with the batch's own shapes, or None if the signature has them."""
        if self._spec is None:
            return None
        pairs = zip(tf.nest.flatten(batch), tf.nest.flatten(self._spec), strict=True)
        if all(leaf.shape == spec.shape for leaf, spec in pairs if tf.is_tensor(leaf)):
            return None
        function = tf.function(
            lambda given: self._plain_step(_with_static_sparse_shapes(given)),
            autograph=calls.STEPS_USE_AUTOGRAPH,
        )
        # Plain Keras never makes this trace, so its failure is no fault of the model's.
        with plain_calls(), contextlib.suppress(Exception):
            return function.get_concrete_function(batch)
        return None


class StepFunction:
    """What Keras's loops call as `train_function`, `test_function` or `predict_function`."""

    def __init__(
        self, model: keras.Model, kind: str, sharding: Sharding, on_batch: Callable[[Any], None]
    ) -> None:
        self._new_step = functools.partial(
            Step,
            model,
            kind,
            sharding,
            calls.wants_xla(model),
            shapes=itertools.count(1),
            mirrors=Mirrors(),
        )
        self.steps: dict[Signature | None, Step] = {}
        self.replaces = getattr(model, f"{kind}_function")
        self._model = model
        self._kind = kind
        self._sharding = sharding
        self._on_batch = on_batch
        self._signatures = PlainSignatures(model, kind)

    def step(self, signature: Signature | None = None) -> Step:
        if signature not in self.steps:
            self.steps[signature] = self._new_step(signature and signature.spec)
        return self.steps[signature]

    def __call__(self, source: Batches) -> Any:
        if not tf.executing_eagerly():
            own_rows.refuse(self._sharding, f"{self._kind}_function inside a tf.function")
            warn_unsplit(
                self._sharding,
                f"Inside a tf.function, {self._kind}_function cannot see each batch's shape, so "
                "one device does the work.",
            )
            return self.replaces(source)
        cluster = self._sharding.cluster
        results = []
        for batch, signature in self._batches_with_signatures(source):
            with cluster.guard() if cluster else contextlib.nullcontext():
                if cluster:
                    batch = self._agreed_batch(cluster, batch)
                if batch is not None:
                    self._on_batch(batch)
                    results.append(self.step(signature)(batch))
        if not results:
            raise StopIteration
        if self._kind != "predict" or len(results) == 1:
            return results[-1]
        return tf.nest.map_structure(calls.join_predictions, *results)

    def _agreed_batch(self, cluster: Cluster, batch: Nest) -> Nest:
        """The batch to run, after comparing it with those of the other workers."""
        if self._sharding.chief_batches:
            return chiefs_batch(cluster, batch)
        if self._sharding.own_rows:
            own_rows.require_rows(batch)
            check_own_rows(cluster, batch)
        else:
            require_same_batch(cluster, batch)
        return batch

    def _batches_with_signatures(self, source: Batches) -> Iterator[tuple[Any, Signature | None]]:
        if isinstance(source, list):  # Keras 3's predict passes a list of batches.
            batches = as_tensors(source)
            yield from zip(batches, self._signatures.of(source, batches), strict=True)
            return
        for batch in map(as_tensors, calls.batches_of_call(self._model, source)):
            yield batch, None if batch is None else self._signatures.of(source, [batch])[0]


def _with_static_sparse_shapes(batch: Nest) -> Nest:
    """Makes each sparse tensor's known shape a constant, where tracing gave it a placeholder."""

    def restate(leaf: Any) -> Any:
        if isinstance(leaf, tf.SparseTensor) and leaf.shape.is_fully_defined():
            return tf.SparseTensor(leaf.indices, leaf.values, leaf.shape)
        return leaf

    return tf.nest.map_structure(restate, batch)
