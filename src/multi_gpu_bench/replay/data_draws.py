"""Do two cells' batches differ only by the random numbers of their input pipeline?"""

from itertools import islice

import numpy as np

from multi_gpu_bench.replay.evidence import Step
from multi_gpu_bench.replay.sites import Values
from multi_gpu_bench.replay.stepper import Subject, batch_values


def is_another_draw(subject: Subject, step: Step, key: str, differing: Values) -> bool:
    """`differing` has this cell's values wherever they are unlike the recorded ones."""
    ours = differing[key]
    other = batch_values(next(islice(subject.batches(1), step.number - 1, None)))[key]
    if np.array_equal(other[: len(ours)] if ours.ndim else other, ours):
        return False
    # A varied tensor that agrees shows that both cells took the same rows. What follows from it
    # under any seed, as a class weight does from a label, cannot then differ by chance.
    agreeing = [
        name
        for name, value in step.theirs.items()
        if name.startswith("batch ") and name not in differing and len(set(_rows(value))) > 1
    ]
    return all(_pairs(subject, 0, name, key) != _pairs(subject, 1, name, key) for name in agreeing)


def _pairs(subject: Subject, seed_offset: int, *keys: str) -> set[tuple[int, ...]]:
    """The rows of two tensors that come together in an epoch."""
    steps = subject.fit_plan.steps_per_epoch if subject.fit_plan else 1
    batches = map(batch_values, islice(subject.batches(seed_offset), steps))
    return {row for b in batches for row in zip(*(_rows(b[key]) for key in keys), strict=False)}


def _rows(tensor: np.ndarray) -> list[int]:
    return [hash(row.tobytes()) for row in np.atleast_1d(tensor)]
