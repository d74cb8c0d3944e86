"""Emits only the part of a planned backward pass that a gradient tape asks for.

The plan covers the gradients of all results. If a result gets no gradient, its part is left out.
Running that part on zeros would cost time, and would turn an infinite slope into NaN.
"""

from collections.abc import Collection, Iterator, Sequence

import tensorflow as tf

from multi_gpu.partition.emit.emitter import Emitter
from multi_gpu.partition.ir.layout import WHOLE, Need, Plan
from multi_gpu.partition.ir.values import Node, Value


class BackwardPass:
    def __init__(self, plan: Plan, nodes: list[Node], upstream: Sequence[Value]) -> None:
        self._plan = plan
        self.nodes = nodes
        # This maps each value to the upstream gradients that it is computed from.
        self._origins = {value: frozenset([value]) for value in upstream}
        for node in nodes:
            origins = frozenset().union(*(self._origins.get(value, ()) for value in node.inputs))
            self._origins.update({v: origins for v in node.outputs if origins and not v.is_index})

    def needs(self, nodes: Sequence[Node]) -> Iterator[tuple[Value, Need]]:
        """The values that these nodes take, each with its layout, or None for a whole op."""
        for node in nodes:
            for split in self._plan.runs[node]:
                yield from ((value, None) for value in node.measured_on)
                if split is None:
                    yield from ((value, None) for value in node.inputs)
                    continue
                for value, layout in split.tensors_taken(node):
                    # The whole ops in a spanning block may take a whole value too.
                    yield value, None if split.spans and layout == WHOLE else layout

    def emit(
        self,
        emitter: Emitter,
        pending: list[Node],
        given: Collection[Value],
        wanted: Collection[Value],
        is_last: bool,
    ) -> list[Node]:
        """Emits what `wanted` needs, taking upstream gradients that are not `given` as absent.

        Returns the nodes that are still to be emitted.
        """

        def has_no_gradient(value: Value) -> bool:
            return value in self._origins and self._origins[value].isdisjoint(given)

        demanded, chosen, left = set(wanted), [], []
        for node in reversed(pending):
            outputs = [value for value in node.outputs if value in demanded]
            zeros = [v for v in outputs if has_no_gradient(v) and v.is_static and not v.is_opaque]
            gradients = [value for value in node.inputs if value in self._origins]
            runs_for_effect = (
                is_last
                and node.has_effects
                and not (gradients and all(map(has_no_gradient, gradients)))
            )
            if runs_for_effect or len(zeros) < len(outputs):
                chosen.append(node)
                demanded.update(value for value, _ in self.needs([node]))
                continue
            for value in zeros:
                emitter.bind(value, WHOLE, tf.zeros(value.shape, value.dtype), None)
            left.append(node)
        emitter.run(chosen[::-1])
        return left[::-1]
