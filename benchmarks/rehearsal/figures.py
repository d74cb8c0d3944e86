"""All that the rehearsal finds out about one way to train one model."""

from dataclasses import dataclass

from multi_gpu.compat import backing_variable
from multi_gpu.partition.emit.launches import size_of

from . import estimate, kernels, tracing
from .counts import counts_of, ring_bytes
from .executed import executed_graph, stand_in_names
from .tasks import tasks_of


@dataclass
class Rehearsed:
    """One step, as the concrete function that runs it."""

    function: object
    devices: int

    def __post_init__(self):
        names = stand_in_names(self.devices)
        self.tasks = tasks_of(executed_graph(self.function), self.function.graph, names)
        self.counts = counts_of(self.tasks, self.devices)
        self.copies_to_host = kernels.copies_to_host(self.tasks)
        sources = [given.task.device for given in self.copies_to_host]
        self.round_trips = [sources.count(device) for device in range(self.devices)]

    def seconds(self, costs, link):
        speed = estimate.LINK_BYTES_PER_SECOND[link]
        stalls = max(self.round_trips) * costs.round_trip
        return stalls + estimate.step_seconds(self.tasks, costs, speed)

    def efficiency(self, plain, link):
        """Plain Keras's time on one GPU as a share of this step's. The range ends at 1."""
        both = (estimate.HIGH, estimate.LOW)
        return sorted(min(plain.seconds(c, link) / self.seconds(c, link), 1) for c in both)

    def rings(self, model):
        """What the busiest GPU sends, in ring all-reduces of the trainable weights."""
        weights = sum(size_of(backing_variable(weight)) for weight in model.trainable_weights)
        return max(self.counts.sent_bytes) / ring_bytes(weights, self.devices)


def rehearse(make, policy, devices, **compile_options):
    """The model, plain Keras's step on one GPU, and the wrapper's step on all."""
    with tracing.pretended_gpus(devices):
        subject = tracing.compiled(make, policy, **compile_options)
        function = tracing.wrapped_step(subject, devices)
        plain = tracing.plain_step(subject)
    return subject.model, Rehearsed(plain, 1), Rehearsed(function, devices)


def rehearse_mirrored(make, policy, devices):
    with tracing.pretended_gpus(devices):
        function = tracing.mirrored_step(make, policy, devices)
    return Rehearsed(function, devices)


def transposed(plain, wrapped):
    """The bytes that the wrapper's first GPU transposes, as a multiple of plain Keras's."""
    ours, theirs = (kernels.transposed_bytes(s.function.graph, s.devices) for s in (wrapped, plain))
    return (ours + 1) / (theirs + 1)
