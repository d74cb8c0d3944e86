"""The gradient of a traced call, cut at each tensor that the caller can see.

A tape can be asked for the gradient of any result, even one from which other results are computed.
So the results are sorted into levels, each computed only from the levels below it, and the backward
pass runs one level at a time.

For example, a model returns `h = f(x)` and `y = g(h)`. Then `h` is level 0 and `y` is level 1. The
backward pass of level 1 returns the gradient that `y` sends to `h`. The tape adds what the caller's
own uses of `h` send, and gives the sum to level 0.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from multi_gpu.compat import graphs, tapes
from multi_gpu.compat.op_types import BRANCHES, branch_taken
from multi_gpu.compat.types import Gradient

BACKWARD_STARTS = "backward_starts"


def can_carry_gradient(tensor: tf.Tensor) -> bool:
    kind = tensor.dtype
    return bool(kind.is_floating or kind.is_complex or kind in (tf.resource, tf.variant))


def _passes_gradients(op: tf.Operation) -> bool:
    with contextlib.suppress(LookupError):
        return tapes.gradient_function(op) is not None
    return True


def sources_of(
    tensors: Iterable[tf.Tensor], captures: Mapping[int, tf.Tensor] | None = None
) -> set[int]:
    """The ids of all tensors that a gradient of `tensors` could reach.

    `captures` maps the inputs of a graph to the tensors of other graphs that they stand for.
    """

    def before(tensor: tf.Tensor) -> Iterable[tf.Tensor]:
        if captures and id(tensor) in captures:
            return [captures[id(tensor)]]
        is_traced = tf.is_symbolic_tensor(tensor) and _passes_gradients(tensor.op)
        return filter(can_carry_gradient, tensor.op.inputs) if is_traced else ()

    return _closure(tensors, before)


def _closure(
    tensors: Iterable[tf.Tensor], before: Callable[[tf.Tensor], Iterable[tf.Tensor]]
) -> set[int]:
    found: set[int] = set()
    pending = list(tensors)
    while pending:
        if id(tensor := pending.pop()) not in found:
            found.add(id(tensor))
            pending += before(tensor)
    return found


class CallGradient:
    """Adds the backward ops to the graph, and knows which gradients a tape would leave None."""

    def __init__(
        self, graph: tf.Graph, watched: Sequence[tf.Tensor], results: Sequence[tf.Tensor]
    ) -> None:
        ops = graphs.ops_in_order(graph)
        made = [
            t for t in results if can_carry_gradient(t) and not any(t is i for i in graph.inputs)
        ]
        self._from_later_results: dict[int, list[Gradient]] = {id(tensor): [] for tensor in made}
        # This maps each op to the inputs that its gradient reaches.
        self._edges: dict[tf.Operation, list[tf.Tensor]] = defaultdict(list)
        self._undefined: set[tf.Operation] = set()
        self._branches: dict[tf.Operation, list[tf.Graph]] = {}
        self._watched = frozenset(map(id, watched))
        self._recordable: list[tf.Tensor] = []  # These are in the order in which they are made.
        recorded = self._intercept_gradients(ops)
        targets = [tensor for tensor in made if id(tensor) in recorded]
        with graph.as_default():
            tf.constant(0, name=BACKWARD_STARTS)
            self.upstream = {
                id(target): tf.raw_ops.Placeholder(dtype=target.dtype, shape=target.shape)
                for target in targets
            }
            """A placeholder for the gradient of each result that a tape would record, by id."""
            found = tf.gradients(targets, [*watched, *made], list(self.upstream.values()))
            gradients = dict(zip(map(id, watched), found, strict=False))
            gradients |= {
                key: tapes.total(terms) for key, terms in self._from_later_results.items()
            }
        self.gradients = {key: value for key, value in gradients.items() if value is not None}
        """For each source, its gradient. For each result, what reaches it from later results."""
        self.levels = self._sort_into_levels(ops, targets)
        self.sources = [
            tensor
            for tensor in (*watched, *made)
            if id(tensor) not in self.upstream and (id(tensor) in self.gradients or self._undefined)
        ]
        """The tensors from which the lowest level is computed."""
        self.choices = [op.inputs[0] for op in self._branches if op in self._edges]
        """The tensors that decide which way each branch goes."""
        self._reached = functools.lru_cache(maxsize=64)(self._reach)

    def _intercept_gradients(self, ops: list[tf.Operation]) -> set[int]:
        """Replaces each op's gradient function. Returns the ids of what a tape would record."""
        recorded = set(self._watched)
        for op in ops:
            is_recorded = not recorded.isdisjoint(map(id, op.inputs))
            try:
                function = tapes.gradient_function(op) if is_recorded else None
            except LookupError:  # This is an error only if a gradient reaches the op.
                function = self._note_undefined
            if function is not None:
                outputs = list(filter(can_carry_gradient, op.outputs))
                recorded.update(map(id, outputs))
                self._recordable += outputs
            if function is not None and op.type in BRANCHES:
                self._branches[op] = graphs.called_graphs(op)
            tapes.set_gradient_function(op, functools.partial(self._gradient_of_op, function))
        return recorded

    def _note_undefined(self, op: tf.Operation, *_: Gradient) -> list[Gradient]:
        self._undefined.add(op)
        return [None] * len(op.inputs)

    def _gradient_of_op(
        self, function: tapes.GradientFunction | None, op: tf.Operation, *upstream: Gradient
    ) -> list[Gradient]:
        """Calls the op's gradient function, but keeps back the gradients that reach a result."""
        found = [None] * len(op.inputs) if function is None else function(op, *upstream)
        gradients = list(found) if isinstance(found, list | tuple) else [found]
        for index, (tensor, gradient) in enumerate(zip(op.inputs, gradients, strict=False)):
            if gradient is not None:
                self._edges[op].append(tensor)
                if id(tensor) in self._from_later_results:
                    self._from_later_results[id(tensor)].append(gradient)
                    gradients[index] = None
        return gradients

    def _sort_into_levels(
        self, ops: list[tf.Operation], targets: list[tf.Tensor]
    ) -> list[list[tf.Tensor]]:
        depth: dict[tf.Operation, int] = defaultdict(int)
        for op in ops:
            below = (
                depth[t.op] + 1 if id(t) in self.upstream else depth[t.op]
                for t in self._edges.get(op, ())
            )
            depth[op] = max(below, default=0)
        count = max((depth[target.op] + 1 for target in targets), default=0)
        return [[t for t in targets if depth[t.op] == level] for level in range(count)]

    def reached(self, given: Collection[int], taken: tuple[int, ...] | None) -> set[int]:
        """The ids of the tensors that get a gradient from the results with the `given` ids.

        `taken` holds the values of `choices`. Without it, a branch counts as both of its sides.
        """
        return self._reached(frozenset(given), taken)

    def _reach(self, given: frozenset[int], taken: tuple[int, ...] | None) -> set[int]:
        chosen = dict(zip(map(id, self.choices), taken or (), strict=False))

        def used_for(tensor: tf.Tensor) -> set[int]:
            op = tensor.op
            if op not in self._branches or id(op.inputs[0]) not in chosen:
                return set(map(id, op.inputs))
            branches = self._branches[op]
            branch = branches[branch_taken(op, chosen[id(op.inputs[0])], len(branches))]
            used = sources_of([branch.outputs[tensor.value_index]])
            pairs = zip(branch.inputs, list(op.inputs)[1:], strict=False)
            return {id(outer) for inner, outer in pairs if id(inner) in used}

        # A tape stops recording where the side that was taken uses nothing that it has recorded.
        recorded = set(self._watched)
        for tensor in self._recordable if chosen else ():
            if not recorded.isdisjoint(used_for(tensor)):
                recorded.add(id(tensor))

        def gradient_inputs(tensor: tf.Tensor) -> list[tf.Tensor]:
            op = tensor.op
            if op in self._undefined:
                raise LookupError(f"gradient registry has no entry for: {op.type}")
            edges = self._edges.get(op, [])
            if not (edges and chosen):
                return edges
            passed = used_for(tensor) & recorded
            return [each for each in edges if id(each) in passed]

        starts = [
            t for level in self.levels for r in level if id(r) in given for t in gradient_inputs(r)
        ]
        return _closure(
            starts,
            lambda tensor: (
                () if id(tensor) in self._from_later_results else gradient_inputs(tensor)
            ),
        )
