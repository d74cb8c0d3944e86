"""Which rows of a batch go to which worker and device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from multi_gpu.cluster import Cluster


@dataclass(frozen=True)
class Shard:
    """Rows `start` to `stop` of a batch of `batch` rows."""

    index: int
    start: int
    stop: int
    batch: int
    worker: int
    device: str
    # Whether sums keep a fixed order. On a GPU, that costs a change of layout for each sum.
    adds_in_order: bool = True

    @property
    def rows(self) -> int:
        return self.stop - self.start


_Shard = TypeVar("_Shard", bound=Shard)


@dataclass(frozen=True)
class Sharding:
    """The devices of a wrapped model, and how it divides batches among them."""

    devices: tuple[str, ...]
    host: str
    fixed_shards: int | None = None
    variables_on_host: bool = False
    cluster: Cluster | None = None
    # With variables_on="all", this maps the id of each weight placed so far to its device.
    owners: dict[int, str] | None = field(default=None, compare=False)
    own_rows: bool = False
    """Whether each of several workers is given only its part of a batch."""
    chief_batches: bool = False
    """Whether all workers use the chief's batch where their own differs from it."""
    rounds_as_if_open: bool = False
    """Whether a graph that knows a size must round as one in which the size is `None` does."""
    on_graph: Callable[[], None] | None = None
    """What `placement` calls at the end of each divided graph, while that is being traced."""

    @property
    def rank(self) -> int:
        return self.cluster.rank if self.cluster else 0

    @property
    def workers(self) -> int:
        return self.cluster.size if self.cluster else 1

    @property
    def device_type(self) -> str:
        return self.devices[0].rpartition(":")[0].rpartition(":")[2]

    @property
    def count(self) -> int:
        return self.fixed_shards or len(self.devices) * self.workers

    def split(self, rows: int) -> list[Shard]:
        """The shards of all workers. Their bounds depend only on `rows` and the shard count."""
        count = min(self.count, rows)
        size, extra = divmod(rows, count)
        bounds = [index * size + min(index, extra) for index in range(count + 1)]
        # With too few rows to go round, every worker computes them all.
        workers = _spread(count, self.workers) if count >= self.workers else [self.rank] * count
        slots = [
            slot
            for worker in sorted(set(workers))
            for slot in _spread(workers.count(worker), len(self.devices))
        ]
        in_order = self.fixed_shards is not None or self.device_type != "GPU"
        return [
            Shard(
                index, bounds[index], bounds[index + 1], rows, worker, self.devices[slot], in_order
            )
            for index, (worker, slot) in enumerate(zip(workers, slots, strict=True))
        ]

    def divides_workers_evenly(self, rows: int) -> bool:
        """Whether each worker's shards cover exactly its equal part of the batch."""
        shards, part = self.split(rows), rows // self.workers
        return all(s.start // part == s.worker == (s.stop - 1) // part for s in shards)

    def local(self, shards: list[_Shard]) -> list[_Shard]:
        return [shard for shard in shards if shard.worker == self.rank]


def _spread(items: int, places: int) -> list[int]:
    """The place of each item, when the items are divided evenly and in order among the places."""
    return [index * min(places, items) // items for index in range(items)]
