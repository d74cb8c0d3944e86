"""Lays the leader's values out for the follower's replicas, where their numbers differ.

Say that one replica has 8 rows, and that four replicas have 2 each. A layer's output is then cut
into four parts of 2 rows. A weight's gradient is a sum over the replicas, and nothing says what
each should add. So each keeps its own part, moved by a quarter of what the two totals are apart.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from gpu_matrix.cell.replay.sites import Site, Stage, Values

_REPLICA = re.compile(r" in replica \d+")
# How Keras shares out these parts of the loss depends on the release, and only their total counts.
_PARTS_OF_THE_LOSS = re.compile(r": (compiled loss|penalties) ")


def suffix(replica: int | None) -> str:
    """What a site's key gets in this replica."""
    return f" in replica {replica}" if replica else ""


def count(keys: Mapping[str, object]) -> int:
    return len({found for key in keys for found in _REPLICA.findall(key)}) + 1


def regroup(theirs: Values, ours: Values, sites: Mapping[str, Site], rows_only: bool) -> Values:
    """`theirs` under the keys of `ours`. A site for which there is no such value is left out."""
    their_keys, found = _by_site(theirs), dict[str, np.ndarray]()
    for key, own_keys in _by_site(ours).items():
        given, own = [theirs[each] for each in their_keys[key]], [ours[each] for each in own_keys]
        if len(given) == len(own):
            found.update(zip(own_keys, given, strict=True))
        elif given and not _PARTS_OF_THE_LOSS.search(key):
            site = sites[own_keys[0]]
            is_batch = site.stage is Stage.BATCH and _are_rows(given, own)
            if is_batch or (
                not site.of_weight and _rows(given) == _rows(own) and _are_rows(given, own)
            ):
                found.update(zip(own_keys, split_like(np.concatenate(given), own), strict=True))
            elif not rows_only:
                is_a_sum = site.stage is Stage.GRADIENT or site.is_differentiated
                found.update(zip(own_keys, _shares(given, own, is_a_sum), strict=False))
    return found


def split_like(whole: np.ndarray, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Another number of rows is divided evenly."""
    if len(whole) != _rows(parts):
        return np.array_split(whole, len(parts))
    return np.split(whole, np.cumsum([len(part) for part in parts])[:-1])


def why_it_differs(
    site: Site, theirs: Values, ours: Values, sites: Mapping[str, Site]
) -> str | None:
    """What a strategy is likely to have done. `theirs` is laid out as `ours` is."""
    keys = _by_site(ours)
    if site.stage is Stage.UPDATE:
        return "the summed gradient is the same, so it treats each replica's part before the sum"
    own = [key for key in keys[_REPLICA.sub("", site.key)] if key in theirs]
    if own and (factor := _factor(site, [theirs[k] for k in own], [ours[k] for k in own])):
        return f"over all replicas, it is {factor:.3g} times as large"
    if site.stage is Stage.LAYER and site.self_contained:
        return "each replica computes it from its own rows, as with batch statistics"
    outputs = (
        each for each in keys.values() if sites[each[0]].self_contained and ours[each[0]].ndim
    )
    rows = [len(ours[key]) for key in next(outputs, ())]
    if len(set(rows)) > 1:
        return f"the replicas get {', '.join(map(str, rows))} rows of this short batch"
    return None


def _by_site(values: Values) -> defaultdict[str, list[str]]:
    keys = defaultdict(list)
    for key in sorted(
        values, key=lambda key: [int(at.split()[-1]) for at in _REPLICA.findall(key)]
    ):
        keys[_REPLICA.sub("", key)].append(key)
    return keys


def _are_rows(given: Sequence[np.ndarray], own: Sequence[np.ndarray]) -> bool:
    return all(part.ndim and part.shape[1:] == given[0].shape[1:] for part in (*given, *own))


def _rows(parts: Sequence[np.ndarray]) -> int:
    return sum(len(part) for part in parts if part.ndim)


def _shares(
    given: Sequence[np.ndarray], own: Sequence[np.ndarray], is_a_sum: bool
) -> list[np.ndarray]:
    """A program may add up or average its replicas' values, so the nearer of the two counts."""
    if any(part.shape != own[0].shape or part.dtype.kind != "f" for part in (*given, *own)):
        return []
    gaps = [(np.sum(given, 0, np.float64) - np.sum(own, 0, np.float64)) / len(own)]
    if not is_a_sum:
        gaps.append(np.mean(given, 0, np.float64) - np.mean(own, 0, np.float64))
    gap = min(gaps, key=lambda each: np.abs(each).max(initial=0))
    return [np.asarray(part + gap, part.dtype) for part in own]


def _factor(site: Site, theirs: Sequence[np.ndarray], ours: Sequence[np.ndarray]) -> float | None:
    """The factor between the two, if they differ by nothing else."""
    is_a_sum = site.of_weight or not ours[0].ndim
    a, b = (
        np.sum(parts, 0, np.float64).ravel() if is_a_sum else np.concatenate(parts, None)
        for parts in (theirs, ours)
    )
    if a.shape != b.shape or a.dtype.kind != "f" or not a.any():
        return None
    factor = float(a @ b / (a @ a))
    is_exact = np.allclose(factor * a, b, rtol=1e-3, atol=1e-3 * np.abs(b).max())
    # One number is always some multiple of another, so only a whole factor says something.
    multiple = max(abs(factor), 1 / max(abs(factor), 1e-9))
    return (
        factor
        if is_exact and round(multiple) > 1 and abs(multiple - round(multiple)) < 1e-3
        else None
    )
