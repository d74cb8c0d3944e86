"""Runs a program plain and wrapped, in float64, and says how the two differ."""

import contextlib
import random
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import tensorflow as tf

from multi_gpu import UnsplitWarning, to_multi_gpu
from multi_gpu.compat import graphs
from multi_gpu.diagnostics.placement.executed import tally
from multi_gpu.model import imbalance
from multi_gpu.partition.emit import exchange

from ..conformance.harness import at_most_available, precision
from ..conformance.registry import FLOAT64_TOLERANCE
from .subjects import randomize
from .uses import EAGER_USES, USES

# A few rows never divide evenly, and the wrapper's own count of the work is rough.
MOST_SHARE = 0.9


@dataclass(frozen=True)
class Verdict:
    """`kind` is one of:

    same       as the plain model run eagerly
    as_graph   as the plain model in a graph, where that differs from its eager self
    whole      the same, but the wrapper said that it gave up dividing the call
    invalid    the plain model cannot run the program
    unspread   the same, but one device did nearly all the matrix work, and no warning said so
    differs, crashes
    """

    kind: str
    detail: str = ""

    @property
    def is_fault(self):
        return self.kind in ("unspread", "differs", "crashes")


@contextlib.contextmanager
def fuzzing():
    """What programs are written and run in. It is entered once for many, as it empties caches."""
    # The programs are tiny, so here the wrapper must warn as it would for a large one.
    with precision("float64"), mock.patch.object(imbalance, "_LEAST_MULTIPLICATIONS", 1):
        yield


@contextlib.contextmanager
def _grappler(is_on):
    """Grappler takes longer than the rest of a small program."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_on})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def _observe(build, call, setting, wrap, traced):
    models = []

    def make(kind):
        random.seed(setting.seed)  # where Keras takes the seeds that a layer is not given
        models.append(model := kind(build, call))
        randomize(model, setting.seed)
        return model, wrap(model)

    seen = USES[setting.use](make, setting, traced)
    leaves = tf.nest.flatten([seen, [variable.numpy() for variable in models[0].variables]])
    names = sorted(seen) if isinstance(seen, dict) else []
    return names, [None if leaf is None else np.asarray(leaf) for leaf in leaves]


def _difference(found, expected):
    if found[0] != expected[0] or len(found[1]) != len(expected[1]):
        return f"results {found[0]} for {expected[0]}"
    for index, pair in enumerate(zip(found[1], expected[1], strict=True)):
        kinds = [None if each is None else (each.dtype.name, each.shape) for each in pair]
        if kinds[0] != kinds[1]:
            return f"result {index} is {kinds[0]} for {kinds[1]}"
        if kinds[0] is not None:
            gap = np.abs(np.subtract(*pair, dtype=float)).max(initial=0)
            if not gap <= FLOAT64_TOLERANCE * np.abs(pair[1]).max(initial=1):
                return f"result {index} is {gap:.3g} off"
    return None


def _busiest_share(executed, setting):
    """The busiest device's share of the matrix work in the graphs that a step has run."""
    # Work on open sizes cannot be counted from the graph.
    is_counted = setting.use in ("step", "fit") and not setting.open_axes
    if not is_counted or at_most_available(setting.devices) == 1:
        return 0
    flops = [work.flops - work.estimated_flops for work in tally(executed).values()]
    return max(flops) / sum(flops) if any(flops) else 0


def compare(build, call, setting):
    def plain(traced):
        with contextlib.suppress(Exception):
            seen = _observe(build, call, setting, lambda model: model, traced)
            if all(leaf is None or np.isfinite(leaf).all() for leaf in seen[1]):
                return seen
        return None

    def wrap(model):
        place = "all" if setting.seed % 8 == 1 else None
        return to_multi_gpu(model, at_most_available(setting.devices), setting.shards, place)

    # Some programs take the routes that GPUs would.
    kinds = ("CPU", "GPU") if setting.seed % 8 == 2 else ("GPU",)
    routes = mock.patch.object(exchange, "FAST_ALL_REDUCE_ON", kinds)
    with _grappler(setting.grappler), routes, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UnsplitWarning)
        if (eager := plain(traced=False)) is None:
            return Verdict("invalid")
        try:
            with graphs.executed_graphs() as executed:
                found = _observe(build, call, setting, wrap, traced=setting.use not in EAGER_USES)
        except Exception as error:
            if setting.use not in EAGER_USES and plain(traced=True) is None:
                return Verdict("invalid")
            return Verdict("crashes", f"{type(error).__name__}: {str(error)[-400:]}")
        if (difference := _difference(found, eager)) is None:
            gave_up = [str(w.message) for w in warned if "one device does" in str(w.message)]
            if gave_up:
                return Verdict("whole", gave_up[0])
            is_announced = any(w.category is UnsplitWarning for w in warned)
            if not is_announced and (share := _busiest_share(executed, setting)) > MOST_SHARE:
                return Verdict("unspread", f"one device does {share:.0%} of the matrix work")
            return Verdict("same")
        if (graph := plain(traced=True)) is not None and _difference(found, graph) is None:
            return Verdict("as_graph", difference)
        # XLA draws other numbers, so only a plain model that it can compile shows a difference.
        return Verdict("invalid" if setting.xla and graph is None else "differs", difference)


def verdict_on(program):
    return compare(*program.functions(), program.setting)


def assert_same(build, call, setting):
    with fuzzing():
        verdict = compare(build, call, setting)
    assert verdict.kind == "same", verdict
