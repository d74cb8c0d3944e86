"""Which cells of a run are compared with which."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import Literal, NamedTuple

from gpu_matrix.matrix.records import CellResult

WRAPPER, STRATEGY = "wrapper", "strategy"


class Pair(NamedTuple):
    """`a` is plain Keras. `b` has more devices in the same version, or is plain in the next."""

    a: CellResult
    b: CellResult

    @property
    def kind(self) -> Literal["plain", "versions"]:
        return "versions" if self.b.plain else "plain"

    @property
    def ids(self) -> tuple[str, str]:
        return self.a.id, self.b.id

    @property
    def between(self) -> list[str]:
        divider = STRATEGY if self.b.own_strategy else WRAPPER
        return [self.a.environment, self.b.environment if self.b.plain else divider]


def is_measured(result: CellResult) -> bool:
    return result.metric_value is not None and result.weights_sha256 is not None


def value_of(result: CellResult) -> float:
    assert result.metric_value is not None
    return result.metric_value


def group(
    results: Iterable[CellResult], key: Callable[[CellResult], Hashable]
) -> list[list[CellResult]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def pairs_of(results: Iterable[CellResult]) -> list[Pair]:
    """The pairs to replay. `results` must be in the matrix's order.

    Among cells that end with the same weights, only the one with the most devices is replayed.
    """
    pairs: list[Pair] = []
    for workload in group(filter(is_measured, results), lambda result: result.workload):
        plains = [result for result in workload if result.plain]
        pairs += (Pair(a, b) for a, b in pairwise(plains))
        for plain in plains:
            cells = (r for r in workload if r.environment == plain.environment and not r.plain)
            for equal in group(cells, lambda cell: cell.weights_sha256):
                pairs.append(Pair(plain, max(equal, key=lambda cell: (cell.gpus, -cell.workers))))
    return pairs
