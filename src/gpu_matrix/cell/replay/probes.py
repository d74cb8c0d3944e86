"""Probes in a step. Each shows the value at its site, and can put another in its place."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.cell.replay import replicas
from gpu_matrix.cell.replay.layer_calls import LayerCalls
from gpu_matrix.cell.replay.sites import Activity, Site, Stage
from gpu_matrix.cell.replay.state import Touched
from multi_gpu.compat import calls, execution, graphs, probing

# By the id of a probe's variable. A graph captures the variables of all probes in it, however
# TensorFlow or the wrapper has rewritten it.
GRAPH_PROBES: "weakref.WeakValueDictionary[int, GraphProbe]" = weakref.WeakValueDictionary()


class GraphProbe:
    """Values pass in and out through variables, so the step stays one graph.

    The offer is empty unless one has just been made, so the graph can also run unwatched.
    """

    def __init__(self, site: Site, dtype: tf.DType, trace: "Trace") -> None:
        self.site, self.dtype, self.trace = site, dtype, trace
        self._latest: tf.Tensor | None = None
        self._next_offer: tf.Tensor | None = None
        # A GPU keeps variables of int32 on the host, where XLA cannot reach them.
        self._held = tf.int64 if dtype == tf.int32 else dtype
        # tf.function lets only its first trace make variables. Another thread is outside it.
        with ThreadPoolExecutor(max_workers=1) as outside:
            outside.submit(self._make_variables).result()
        GRAPH_PROBES[id(self._value.handle)] = GRAPH_PROBES[id(self._offer.handle)] = self

    def _make_variables(self) -> None:
        empty = tf.zeros([0], self._held)
        self._value, self._offer = (
            tf.Variable(empty, trainable=False, shape=tf.TensorShape(None)) for _ in range(2)
        )

    def exchange(self, tensor: tf.Tensor, takes_offers: bool) -> tf.Tensor:
        """Keep `tensor`, and give the value that was offered, or `tensor` if none fits."""
        # Raw ops are traced several times as fast as their Python wrappers.
        ops, held = tf.raw_ops, tensor if self._held == self.dtype else tf.cast(tensor, self._held)
        self._value.assign(held, read_value=False)
        if not takes_offers:
            return ops.StopGradient(input=tensor)
        offer, flat = self._offer.value(), ops.Reshape(tensor=held, shape=[-1])
        offered, size = ops.Size(input=offer), ops.Shape(input=flat)
        start = ops.SelectV2(condition=ops.Equal(x=offered, y=size), t=0, e=offered)
        chosen = ops.Slice(input=ops.ConcatV2(values=[offer, flat], axis=0), begin=start, size=size)
        chosen = tf.cast(ops.Reshape(tensor=chosen, shape=tf.shape(tensor)), self.dtype)
        chosen.set_shape(tensor.shape)
        return ops.StopGradient(input=chosen)

    def offer(self, value: np.ndarray) -> np.ndarray:
        """It holds for the next run only. The result is `value`, in the offer's own memory."""
        flat = value.reshape(-1).astype(self._held.as_numpy_dtype, copy=False)
        self._next_offer = execution.empty_variable_like(self._offer.handle)
        execution.write(self._next_offer, held := tf.constant(flat))
        return execution.view(held).reshape(value.shape) if flat.dtype == value.dtype else value

    def handle_for_a_run(self, captured: tf.Tensor) -> tf.Tensor:
        """Each run writes to a new variable, as XLA cannot change the shape of one that is set."""
        if captured is self._value.handle:
            self._latest = execution.empty_variable_like(captured)
            return self._latest
        offer, self._next_offer = self._next_offer, None
        return captured if offer is None else offer

    def take(self) -> np.ndarray:
        latest, self._latest = self._latest, None
        return execution.view(execution.read(latest, self._held))


def handles_for_a_run(captured: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """What to pass for the tensors that a graph has captured, whether the run is watched or not."""
    probes = (GRAPH_PROBES.get(id(each)) for each in captured)
    pairs = zip(probes, captured, strict=True)
    return [probe.handle_for_a_run(each) if probe else each for probe, each in pairs]


@dataclass(eq=False)
class EagerProbe:
    site: Site
    dtype: tf.DType
    value: tf.Tensor


@dataclass
class _Readers:
    """The layers that read a tensor, and so make its gradient, and the layers around those."""

    enclosing: list[str]
    layers: list[str] = field(default_factory=list)
    site: Site | None = None

    def innermost(self) -> list[str]:
        inner = [layer for layer in dict.fromkeys(self.layers) if layer not in self.enclosing]
        return inner or self.enclosing[:1]


@dataclass(eq=False)
class Trace:
    """The probes in one graph or one eager step, in the order of their work."""

    graph: tf.Graph | None
    activity: Activity
    # It places a probe and gives the value to go on with. Without it, no probes are placed.
    place: Callable[["Trace", Site, tf.Tensor], tf.Tensor] | None
    probes: list[Any] = field(default_factory=list)
    touched: Touched = field(default_factory=Touched)
    without_gradient: set[int] = field(default_factory=set)  # the ids of such weights
    penalised: list[str] = field(default_factory=list)  # the layers that add to the loss
    layer_calls: LayerCalls = field(default_factory=LayerCalls)
    loss_calls: list[tuple[Any, list[Site]]] = field(default_factory=list)  # each with its inputs
    is_repeated: bool = False  # A step runs its graph more than once, so no site has one value.
    number: int = field(default_factory=itertools.count().__next__)
    _counts: Counter[object] = field(default_factory=Counter)
    # Holding each probed tensor keeps its id from reuse.
    _readers: dict[int, tuple[tf.Tensor, _Readers]] = field(default_factory=dict)

    def is_current(self) -> bool:
        """It is False inside a loop or a branch, where a site has no one value in a step."""
        return self.place is not None and current_graph() is self.graph

    def count(self, *key: object) -> int:
        """How often `key` came up before in this replica."""
        key = (*key, execution.replica_number())
        self._counts[key] += 1
        return self._counts[key] - 1

    def has_probed(self, tensor: object) -> bool:
        return id(tensor) in self._readers

    def sites_of(self, tensors: Sequence[object]) -> list[Site]:
        known = (self._readers[id(each)][1].site for each in tensors if self.has_probed(each))
        return [site for site in known if site]

    def note_reader(self, tensor: object, reader: str, callers: Sequence[str] = ()) -> None:
        if self.has_probed(tensor):
            readers = self._readers[id(tensor)][1]
            readers.layers.append(reader)
            readers.enclosing += callers

    def exchange(self, site: Site, tensor: Any) -> Any:
        """Probe a value that no gradient flows through."""
        if not (is_plain(tensor) and self.place and self.is_current()):
            return tensor
        site.key += replicas.suffix(execution.replica_number())
        return self.place(self, site, tensor)

    def intercept(self, site: Site, tensor: Any, scope: str) -> Any:
        """Probe a value, and each gradient that comes back to it.

        `scope` is blamed for the gradient if no layer reads the value.
        """
        if not (is_plain(tensor) and self.is_current()):
            return tensor
        readers = _Readers([scope], site=site)
        attached = calls.attachments(tensor, in_graph=True)
        behind = replace(site, key=f"{site.key} logits", label=f"{site.label} (as logits)")
        result = self._bridge(site, tensor, readers)
        # A cross-entropy loss goes around a softmax, and must still do so.
        if (logits := attached.get(probing.LOGITS_ATTRIBUTE)) is not None:
            attached[probing.LOGITS_ATTRIBUTE] = self._bridge(behind, logits, readers)
        calls.set_attachments(result, attached)
        self._readers[id(result)] = (result, readers)
        return result

    def intercept_all(self, site: Site, structure: Any, scope: str, again: bool = False) -> Any:
        """Probe each tensor in `structure`. One that a probe has made is probed only `again`."""
        leaves = tf.nest.flatten(structure)
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, tf.Tensor)}
        replaced = {}
        for position, (identity, tensor) in enumerate(tensors.items()):
            if is_plain(tensor) and (again or not self.has_probed(tensor)):
                label = site.label + (f" [{position}]" if len(tensors) > 1 else "")
                one = replace(site, key=f"{site.key} {position}", label=label)
                replaced[identity] = self.intercept(one, tensor, scope)
        if not replaced:
            return structure
        return tf.nest.pack_sequence_as(structure, [replaced.get(id(x), x) for x in leaves])

    def exchange_slices(self, site: Site, slices: tf.IndexedSlices, shape: tf.TensorShape) -> Any:
        """Probe a sparse gradient by its dense sum, but hand on the same slices, adjusted.

        An optimizer can treat slices, and repeated ones above all, unlike a dense gradient.
        """
        indices = slices.indices
        total = tf.math.unsorted_segment_sum(slices.values, indices, shape[0])
        total = tf.ensure_shape(total, shape)
        repeats = tf.math.unsorted_segment_sum(tf.ones_like(slices.values), indices, shape[0])
        shortfall = self.exchange(site, total) - total
        values = slices.values + tf.gather(shortfall, indices) / tf.gather(repeats, indices)
        return tf.IndexedSlices(values, indices, slices.dense_shape)

    def _bridge(self, site: Site, tensor: tf.Tensor, readers: _Readers) -> tf.Tensor:
        replacement = self.exchange(site, tensor)
        is_watched = self.graph is not None or graphs.tape_is_recording()
        if replacement is tensor or not (tensor.dtype.is_floating and is_watched):
            return replacement

        def backward(gradient: Any) -> tuple[Any, None]:
            if not self.is_current():
                return gradient, None
            key = f"{site.key} gradient"
            back = Site(f"{key} {self.count(site)}", Stage.GRADIENT, f"gradient at {site.label}")
            back.owner = site.owner
            back.makers, back.others = readers.innermost(), sorted(set(readers.enclosing))
            dense = tf.ensure_shape(tf.convert_to_tensor(gradient), tensor.shape)
            # A bridge again, as a gradient penalty differentiates this gradient in turn.
            return self._bridge(back, dense, _Readers(list(site.makers))), None

        @tf.custom_gradient
        def substitute(_: tf.Tensor, value: tf.Tensor) -> Any:
            return tf.identity(value), backward

        return substitute(tensor, replacement)


@contextmanager
def keep_control_edges() -> Iterator[None]:
    """Run probed graphs in here.

    In such a graph Grappler's dependency pass drops edges that order a variable's reads and
    writes, and a layer may read a weight after its update. No arithmetic depends on the pass.
    """
    before = tf.config.optimizer.get_experimental_options().get("dependency_optimization")
    tf.config.optimizer.set_experimental_options({"dependency_optimization": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"dependency_optimization": before})


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_plain(value: object) -> bool:
    """A dense tensor of real numbers."""
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)
