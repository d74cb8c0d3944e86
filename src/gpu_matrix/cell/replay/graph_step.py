"""A step that is one run of a graph. Values are offered before it runs, and read after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.cell.replay import replicas
from gpu_matrix.cell.replay.probes import GRAPH_PROBES, GraphProbe, Trace, keep_control_edges
from gpu_matrix.cell.replay.sites import INPUT_DATA, Activity, Site, Stage, Values
from gpu_matrix.cell.replay.steps import STEP, Setting, Step
from multi_gpu.compat import execution
from multi_gpu.partition.emit.streams import POSITION_NAME

TRACE_ATTRIBUTE = "_gpu_matrix_trace"
_READS_OF_A_DATASET = ("IteratorGetNext", "MultiDeviceIteratorGetNext", "ReduceDataset")


@dataclass
class Graph:
    """What is known of a traced function that has to do with Keras."""

    traces: list[Trace]
    probes: list[GraphProbe]
    handles: list[tf.Tensor]  # of its variables, without those of the probes
    probe_handles: list[tf.Tensor]
    seed_handles: set[int]
    op_types: set[str]
    signature: Any  # the structure of its arguments
    # The last inventory, and the sites and probes under its keys.
    named: tuple[Any, dict[str, Site], dict[str, GraphProbe]] = field(default=(None, {}, {}))

    @classmethod
    def of(cls, function: Any, captured: Sequence[tf.Tensor]) -> "Graph | None":
        if not hasattr(function, TRACE_ATTRIBUTE):
            live = {probe for each in captured if (probe := GRAPH_PROBES.get(id(each)))}
            own = getattr(function.graph, TRACE_ATTRIBUTE, None)
            inner = sorted({probe.trace for probe in live}, key=lambda trace: trace.number)
            traces = list(dict.fromkeys([own, *inner] if own else inner))
            if not traces and execution.is_from_a_saved_model(function):
                traces = [Trace(None, Activity.OWN, None)]  # It is compared from the outside.
            positions = (
                v for v in execution.variables_of(function) if v.name.startswith(POSITION_NAME)
            )
            found = traces and cls(
                traces,
                [p for trace in traces for p in trace.probes if p in live],
                [h for h in captured if h.dtype == tf.resource and id(h) not in GRAPH_PROBES],
                [h for h in captured if id(h) in GRAPH_PROBES],
                {id(variable.handle) for variable in positions},
                execution.op_types(function.graph),
                function.structured_input_signature,
            )
            setattr(function, TRACE_ATTRIBUTE, found or None)
        return getattr(function, TRACE_ATTRIBUTE)

    @property
    def random_ops(self) -> list[str]:
        return list(filter(execution.is_random_op, self.op_types))


class GraphStep(Step):
    def __init__(
        self,
        setting: Setting,
        graph: Graph,
        inputs: Sequence[tf.Tensor],
        run: Callable[[Sequence[tf.Tensor]], Any],
    ) -> None:
        super().__init__(setting, graph.traces)
        self._graph, self._inputs, self._run_graph = graph, list(inputs), run
        self._handles = graph.handles + [each for each in inputs if each.dtype == tf.resource]
        self.seed_handles = graph.seed_handles
        self.draws = bool(graph.random_ops)
        self.has_kernel_streams = any(map(execution.is_stateful_op, graph.random_ops))
        # A dataset would go on to other rows, or shuffle anew.
        self.can_run_again = not any(
            kind.startswith(_READS_OF_A_DATASET) for kind in graph.op_types
        )

    def run(self) -> Any:
        side = self.setting.side
        self.start.watch(self._handles)
        if not side.leads:
            self.receive()
            if error := self.header.get("error"):
                self._run_graph(self._inputs)  # The program may expect the error, and handle it.
                side.part(f"fails with {error}", STEP)
        self.pair()
        self._name_probes()
        arguments = self._exchange_arguments()
        if side.leads:
            try:
                values = self._run({}, redraws=False)
            except Exception as error:
                side.event(STEP, error=type(error).__name__)
                raise
            outputs = self._outputs
            self.lead(arguments | values)
            return outputs
        self.agree_before()
        values = self._run({} if self.may_work_otherwise else self.theirs, redraws=False)
        outputs = self._outputs
        self.follow(arguments | values)
        return self._with_their_results(outputs)

    def _name_probes(self) -> None:
        graph = self._graph
        if graph.named[0] is not self.paired:
            probes = self.name_probes([p for p in graph.probes if not p.trace.is_repeated])
            graph.named = self.paired, self.sites, probes
        self.sites = dict(graph.named[1])

    def _exchange_arguments(self) -> Values:
        """Keras's loops have had their batch compared already."""
        inputs = self._inputs if self.setting.activity is Activity.OWN else []
        places = [place for place, _ in _tensors_in(self._graph.signature)]
        if len(places) != len(inputs):
            places = [(at, "") for at in range(len(inputs))]
        positions = {}
        for at, (number, replica) in enumerate(places):
            if inputs[at].dtype not in (tf.resource, tf.variant):
                key, label = f"argument {number}{replica}", f"argument {number + 1} of the function"
                self.sites[key], positions[key] = Site(key, Stage.BATCH, label, [INPUT_DATA]), at
        values = {key: execution.view(inputs[at]) for key, at in positions.items()}
        self._take_up(values)
        for key, at in positions.items():
            if key in self.theirs and self.theirs[key].shape == values[key].shape:
                with tf.device(inputs[at].device):
                    inputs[at] = tf.constant(self.theirs[key], inputs[at].dtype)
        return values

    def _run(self, offers: Values, redraws: bool) -> Values:
        probes = self._graph.named[2]
        for key in probes.keys() & offers.keys():
            offers[key] = probes[key].offer(offers[key])
        with keep_control_edges():
            self._outputs = self._run_graph(self._inputs)
        values = {key: probe.take() for key, probe in probes.items()}
        for site, tensor in result_sites(self, self._outputs):
            self.sites[site.key], values[site.key] = site, execution.view(tensor)
        return values | self.read_metrics(set(map(id, self._handles)))

    def _with_their_results(self, outputs: Any) -> Any:
        results = [(site.key, tensor) for site, tensor in result_sites(self, outputs)]
        fits = all(key in self.theirs and self.theirs[key].shape == t.shape for key, t in results)
        replaced = {
            id(tensor): tf.constant(self.theirs[key], tensor.dtype)
            for key, tensor in results
            if fits and not np.array_equal(self.theirs[key], execution.view(tensor))
        }
        if not replaced:
            return outputs
        return tf.nest.map_structure(
            lambda leaf: replaced.get(id(leaf), leaf), outputs, expand_composites=True
        )


def result_sites(step: Step, outputs: Any) -> Iterator[tuple[Site, tf.Tensor]]:
    """The tensors that a step returns: its logs by name, and anything else by position."""
    activity = step.setting.activity
    if isinstance(outputs, tf.experimental.Optional):  # Keras 3.7 to 3.15 wrap their logs in one.
        outputs = outputs.get_value() if outputs.has_value() else None
    if isinstance(outputs, dict) and activity in (Activity.TRAIN, Activity.TEST):
        for name, value in outputs.items():
            label = f"logged {name}{activity.label_suffix}"
            site = Site(
                f"{activity}: log {name}", Stage.METRIC, label, [f"metric {name}"], is_a_result=True
            )
            # A logged loss follows the loss and the penalties. No other metric reads them.
            site.others = step.loss_makers if str(name).endswith("loss") else []
            if isinstance(value, tf.Tensor):
                yield site, value
        return
    name = "prediction" if activity is Activity.PREDICT else "returned value"
    for (at, replica), leaf in _tensors_in(outputs):
        if leaf.dtype not in (tf.resource, tf.variant):
            key, label = f"{activity}: {name} {at}{replica}", f"{name} {at}"
            yield (
                Site(key, Stage.LAYER, label, [activity.code], step.loss_makers, is_a_result=True),
                leaf,
            )


def _tensors_in(structure: Any) -> Iterator[tuple[tuple[int, str], Any]]:
    """Each tensor or spec, with a position that no number of replicas changes, and its replica."""
    position = 0
    for leaf in tf.nest.flatten(structure):
        for replica, part in enumerate(execution.replica_parts(leaf)):
            inside = tf.nest.flatten(part, expand_composites=True)
            tensors = [each for each in inside if isinstance(each, tf.Tensor | tf.TensorSpec)]
            for at, tensor in enumerate(tensors, start=position):
                yield (at, replicas.suffix(replica)), tensor
        position += len(tensors)
