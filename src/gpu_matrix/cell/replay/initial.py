"""Compares how the two sides initialise their weights, before the leader's take their place.

Equal values settle it. So do values that are nearly equal, as those come from the same random
numbers. Otherwise both sides draw many times, and the host compares the statistics.
"""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.cell.inventory import VariableEntry
from gpu_matrix.cell.replay import rounding
from gpu_matrix.cell.replay.observations import Observations, Pair
from gpu_matrix.cell.replay.sites import Site, Stage
from gpu_matrix.protocol import Moment
from multi_gpu.compat import backing_variable, execution, initializers, probing
from multi_gpu.compat.initializers import Initializer
from multi_gpu.compat.types import Weight
from multi_gpu_rounding import INITIAL_WEIGHTS

_KEPT_ENTRIES = 4096
# This many values show a change of 1% in a normal distribution's width.
_WANTED_VALUES = 2**20
_FEWEST_DRAWS, _MOST_DRAWS, _DRAWS_FOR_ALL = 8, 4096, 12_288
_SAME_NUMBERS = 0.2
_FEWEST_ENTRIES = 16
_COARSE = 0.05

Moments = dict[str, tuple[float, float, int]]  # by statistic: its mean, variance and count
# The statistics of many draws, and the first values drawn. It is None if the draws never vary.
Draws = tuple[Moments, list[float]] | None


class Initializers:
    """Knows the initializer behind each weight, which Keras does not keep."""

    def __init__(self) -> None:
        self._by_variable: dict[int, Initializer] = {}
        # Keras 3 gives a weight its variable later if it is made while shapes are inferred.
        self._deferred: list[tuple[weakref.ref[Weight], Initializer]] = []
        self._sampled: set[int] = set()
        self._samples: set[bytes] = set()
        self._digest = hashlib.sha256()
        self._draws: dict[object, Draws] = {}

    def note(self, weight: Weight, initializer: Initializer) -> None:
        if (variable := backing_variable(weight)) is None:
            self._deferred.append((weakref.ref(weight), initializer))
            return
        self._remember(variable, initializer)
        if tf.executing_eagerly() and not execution.is_tracing() and variable.dtype.is_floating:
            sample = first_entries(execution.view(variable.read_value()))[:4]
            self._digest.update(sample.tobytes())
            self._samples.update([sample.tobytes()] if len(set(sample)) > 1 else [])
            self._sampled.add(id(variable))

    def _remember(self, variable: tf.Variable, initializer: Initializer) -> None:
        self._by_variable[id(variable)] = initializer
        weakref.finalize(variable, self._forget, id(variable))

    def _forget(self, identity: int) -> None:
        self._by_variable.pop(identity, None)
        self._sampled.discard(identity)

    @property
    def digest(self) -> str:
        """It is equal on both sides as long as they have drawn the same initial values."""
        return self._digest.hexdigest()

    def has_set(self, variable: tf.Variable, a: np.ndarray, b: np.ndarray) -> bool:
        """Whether the program must have set a new weight that differs though the digests agree.

        Two layers that are made in another order only swap their draws.
        """
        is_swapped = self._samples.issuperset(each[:4].tobytes() for each in (a, b))
        return id(variable) in self._sampled and (not is_swapped or np.array_equal(a[:4], b[:4]))

    def of(self, variable: tf.Variable) -> Initializer | None:
        while self._deferred:
            reference, initializer = self._deferred.pop()
            if (weight := reference()) is not None and backing_variable(weight) is not None:
                self._remember(backing_variable(weight), initializer)
        return self._by_variable.get(id(variable))

    def draw(self, variables: Sequence[tf.Variable]) -> list[Draws]:
        """Weights that are drawn alike share their draws."""
        kinds = [self._kind(variable) for variable in variables]
        most = min(_DRAWS_FOR_ALL // max(len(set(kinds)), 1), _MOST_DRAWS)
        for kind, variable in zip(kinds, variables, strict=True):
            if kind not in self._draws:
                self._draws[kind] = _redraw(self.of(variable), variable, most)
        return [self._draws[kind] for kind in kinds]

    def _kind(self, variable: tf.Variable) -> object:
        source: Any = self.of(variable)
        is_stock = type(source).__module__.startswith(("keras.", "tf_keras."))
        how = repr((type(source), source.get_config())) if is_stock else source
        return how, tuple(variable.shape)

    def site(self, entry: VariableEntry) -> Site:
        source, facts = self.of(entry.variable), entry.facts
        name = getattr(source, "__name__", type(source).__name__)
        maker = facts.maker if source is None else f"initializer {name}"
        label = f"initial value of {facts.label}"
        return Site(f"{label} at first", Stage.INITIAL, label, [maker], owner=entry.variable)


def first_entries(value: np.ndarray) -> np.ndarray:
    return np.asarray(value.ravel()[:_KEPT_ENTRIES], np.float64)


def only_rounds(a: np.ndarray, b: np.ndarray) -> bool:
    return rounding.distance(a, b) <= INITIAL_WEIGHTS * _norm(a)


def differ_by_more_than_a_stream(a: np.ndarray, b: np.ndarray) -> bool:
    """Values from other random numbers are far apart, and neither side's are constant."""
    if a.shape != b.shape or only_rounds(a, b):
        return False
    if any(len(np.unique(value)) == 1 and value.size >= _FEWEST_ENTRIES for value in (a, b)):
        return True
    spread = _norm(a - a.mean())
    return a.size >= _FEWEST_ENTRIES and rounding.distance(a, b) < _SAME_NUMBERS * spread


def judge(
    pair: Pair, theirs: Draws, ours: Draws, source: Initializer | None, observations: Observations
) -> None:
    """`pair` has the first entries of a weight whose values differ by more than rounding."""
    a, b, label = pair.theirs, pair.ours, pair.site.label
    drawn = [(np.array(theirs[1]), np.array(ours[1]))] if theirs and ours else []
    # An initializer that never varies gives a pattern, unless it has a seed built in.
    has_no_seed = probing.is_stock(source) or len(np.unique(b)) <= -(-b.size // 2)
    is_pattern = source is not None and not (theirs or ours) and has_no_seed
    if is_pattern or any(differ_by_more_than_a_stream(*each) for each in [(a, b), *drawn]):
        observations.differs(pair)
        return
    first, second = (theirs[0], ours[0]) if theirs and ours else map(_moments_of_parts, (a, b))
    observations.mark_random(pair.site, [Moment(n, first[n], second[n]) for n in second])
    observations.differs(pair)
    if _resolution(first, second) > _COARSE:
        observations.remarks[f"the {label} has too few random values to compare them"] = None


def _redraw(initializer: Initializer | None, variable: tf.Variable, most: int) -> Draws:
    if initializer is None:
        return None
    wanted = min(_WANTED_VALUES // max(variable.shape.num_elements(), 1), most)
    first, second = (initializers.draw(initializer, variable, seed) for seed in (1, 2))
    if np.array_equal(first, second):
        return None
    tables = []
    kept: np.ndarray = np.zeros(0)
    for draws in initializers.draw_many(initializer, variable, max(wanted, _FEWEST_DRAWS)):
        tables.append(_statistics(draws))
        kept = np.append(kept, draws.ravel()[: _KEPT_ENTRIES - len(kept)])
    return _moments_of(tables), kept.tolist()


def _norm(value: np.ndarray) -> float:
    return float(np.linalg.norm(np.nan_to_num(value, posinf=0, neginf=0)))


def _moments_of_parts(value: np.ndarray) -> Moments:
    parts = np.array_split(value, max(min(value.size, _FEWEST_ENTRIES), 1))
    return _moments_of([_statistics(part[None]) for part in parts])


def _moments_of(tables: Sequence[np.ndarray]) -> Moments:
    names = ("mean", "mean square", "mean size", "largest size", "overlap of rows")
    table = np.concatenate(tables)
    spread = table.var(axis=0, ddof=1) if len(table) > 1 else np.zeros(len(names))
    return {
        name: (float(mean), float(variance), len(table))
        for name, mean, variance in zip(names, table.mean(axis=0), spread, strict=True)
    }


def _statistics(draws: np.ndarray) -> np.ndarray:
    """One row for each draw. The first values of a large one are enough."""
    # The overlap is zero for an orthogonal matrix, which is otherwise much like a normal one.
    matrices = draws.reshape(len(draws), -1, draws.shape[-1] if draws.ndim > 2 else 1)
    lines = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.transpose(0, 2, 1)
    overlap = (
        abs(lines[:, :2].prod(axis=1).sum(axis=1)) if lines.shape[1] > 1 else np.zeros(len(draws))
    )
    first = draws.reshape(len(draws), -1)[:, :_WANTED_VALUES]
    values = np.nan_to_num(first.astype(np.float64), posinf=0, neginf=0)
    sizes = np.abs(values)
    means = (each.mean(axis=1) for each in (values, np.square(values), sizes))
    return np.stack([*means, sizes.max(axis=1, initial=0), overlap], axis=1)


def _resolution(a: Moments, b: Moments) -> float:
    """About the least relative change of width that the host's test is sure to see."""
    (mean, *_), sides = a["mean square"], (a["mean square"], b["mean square"])
    if min(count for _, _, count in sides) < 2 or not mean:
        return np.inf
    return 3 * float(np.sqrt(sum(variance / count for _, variance, count in sides))) / mean
