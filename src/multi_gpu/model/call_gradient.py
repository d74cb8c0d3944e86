"""The gradient of a traced call, cut wherever the caller can see a tensor.

A tape can be asked for the gradient at any result, so the gradient that reaches a result from later
ones leaves the graph there, and the result's whole gradient comes back in. Results are sorted into
levels, each of which follows only from those below it.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from multi_gpu.compat import graphs, tapes
from multi_gpu.compat.op_types import BRANCHES, SWITCHES
from multi_gpu.compat.types import Gradient

BACKWARD_STARTS = "backward_starts"
_CHOICES = (*BRANCHES, *SWITCHES)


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
    """The ids of all that these could have a gradient for. `captures` lead into other graphs."""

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
        self._cuts: dict[int, list[Gradient]] = {id(tensor): [] for tensor in made}
        # For each op, the inputs that its gradient reaches.
        self._edges: dict[tf.Operation, list[tf.Tensor]] = defaultdict(list)
        self._undefined: set[tf.Operation] = set()
        self._branches: dict[tf.Operation, list[tf.Graph]] = {}
        self._watched = frozenset(map(id, watched))
        self._recordable: list[tf.Tensor] = []  # in the order in which they are made
        recorded = self._follow(ops)
        targets = [tensor for tensor in made if id(tensor) in recorded]
        with graph.as_default():
            tf.constant(0, name=BACKWARD_STARTS)
            self.upstream = {
                id(target): tf.raw_ops.Placeholder(dtype=target.dtype, shape=target.shape)
                for target in targets
            }
            """For each result that a tape would record, by its id, its whole gradient."""
            found = tf.gradients(targets, [*watched, *made], list(self.upstream.values()))
            gradients = dict(zip(map(id, watched), found, strict=False))
            gradients |= {key: tapes.total(terms) for key, terms in self._cuts.items()}
        self.gradients = {key: value for key, value in gradients.items() if value is not None}
        """For each source, its gradient. For each result, what reaches it from later results."""
        self.levels = self._sort(ops, targets)
        self.sources = [
            tensor
            for tensor in (*watched, *made)
            if id(tensor) not in self.upstream and (id(tensor) in self.gradients or self._undefined)
        ]
        """What the lowest level follows from."""
        self.choices = [op.inputs[0] for op in self._branches if op in self._edges]
        """The tensors that decide which way each branch goes."""
        self._reached = functools.lru_cache(maxsize=64)(self._reach)

    def _follow(self, ops: list[tf.Operation]) -> set[int]:
        """Take over the gradient of each op. Returns the ids of what a tape would record."""
        recorded = set(self._watched)
        for op in ops:
            is_recorded = not recorded.isdisjoint(map(id, op.inputs))
            try:
                function = tapes.gradient_function(op) if is_recorded else None
            except LookupError:  # an error only if a gradient gets here
                function = self._lacking
            if function is not None:
                outputs = list(filter(can_carry_gradient, op.outputs))
                recorded.update(map(id, outputs))
                self._recordable += outputs
            if function is not None and op.type in _CHOICES:
                self._branches[op] = graphs.called_graphs(op)
            tapes.set_gradient_function(op, functools.partial(self._through, function))
        return recorded

    def _lacking(self, op: tf.Operation, *_: Gradient) -> list[Gradient]:
        self._undefined.add(op)
        return [None] * len(op.inputs)

    def _through(
        self, function: tapes.GradientFunction | None, op: tf.Operation, *upstream: Gradient
    ) -> list[Gradient]:
        found = [None] * len(op.inputs) if function is None else function(op, *upstream)
        gradients = list(found) if isinstance(found, list | tuple) else [found]
        for index, (tensor, gradient) in enumerate(zip(op.inputs, gradients, strict=False)):
            if gradient is not None:
                self._edges[op].append(tensor)
                if id(tensor) in self._cuts:
                    self._cuts[id(tensor)].append(gradient)
                    gradients[index] = None
        return gradients

    def _sort(self, ops: list[tf.Operation], targets: list[tf.Tensor]) -> list[list[tf.Tensor]]:
        depth: dict[tf.Operation, int] = defaultdict(int)
        for op in ops:
            below = (depth[t.op] + (id(t) in self.upstream) for t in self._edges.get(op, ()))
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
            branch = _branch(op, self._branches[op], chosen[id(op.inputs[0])])
            used = sources_of([branch.outputs[tensor.value_index]])
            pairs = zip(branch.inputs, list(op.inputs)[1:], strict=False)
            return {id(outer) for inner, outer in pairs if id(inner) in used}

        # A tape stops recording where the side that was taken uses nothing that it has recorded.
        recorded = set(self._watched)
        for tensor in self._recordable if chosen else ():
            if not recorded.isdisjoint(used_for(tensor)):
                recorded.add(id(tensor))

        def behind(tensor: tf.Tensor) -> list[tf.Tensor]:
            op = tensor.op
            if op in self._undefined:
                raise LookupError(f"gradient registry has no entry for: {op.type}")
            edges = self._edges.get(op, [])
            if not (edges and chosen):
                return edges
            passed = used_for(tensor) & recorded
            return [each for each in edges if id(each) in passed]

        starts = [t for level in self.levels for r in level if id(r) in given for t in behind(r)]
        return _closure(starts, lambda tensor: () if id(tensor) in self._cuts else behind(tensor))


def _branch(op: tf.Operation, branches: list[tf.Graph], choice: int) -> tf.Graph:
    if op.type in BRANCHES:
        return branches[not choice]
    return branches[choice if 0 <= choice < len(branches) else -1]
