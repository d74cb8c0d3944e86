"""Did a wrapped model really use its devices? Read from the plan of its training step."""

from collections.abc import Sequence
from typing import NamedTuple

from multi_gpu.compat import keras
from multi_gpu.compat.types import Nest
from multi_gpu.model.tracing import batch_rows

_NEARLY_ALL = 0.9


class Spread(NamedTuple):
    """The first two are the fields of the host's record of the same name."""

    cause: str | None = None  # why it ran on one device; None if it did not
    detail: str = ""
    divided_share: float = 0  # of the matrix work


def measure_spread(parallel: keras.Model, batch: Nest, warned: Sequence[str]) -> Spread:
    """`warned` has the text of each `UnsplitWarning` that training gave."""
    sharding, rows = parallel.sharding, batch_rows(batch) or 1
    if parallel.run_eagerly:
        return Spread("run_eagerly", "With run_eagerly=True there is no graph to divide.")
    if len({(shard.worker, shard.device) for shard in sharding.split(rows)}) == 1:
        detail = f"A batch has {rows} row(s), and they all go to one device."
        return Spread("too few rows", detail)
    function = parallel.make_train_function()
    if not hasattr(function, "step"):
        return Spread("own train function", " ".join(warned) or "The model brings its own.")
    share = function.step().balance(batch).undivided_share
    detail = " ".join([f"{share:.0%} of its matrix work is not divided.", *warned[:1]])
    if share == 1 or (warned and share > _NEARLY_ALL):
        return Spread("work that cannot be divided", detail)
    return Spread(None, detail if warned else "", 1 - share)
