"""Derives an op's splits and result sizes from an equation that names its axes, as in an einsum.

In "ik,kj->ij", each letter is a *factor*. Splitting `i` takes the left operand's rows and gives the
result's rows. Splitting `k`, which the result lacks, gives a partial sum. The other signs are:

    A    A capital letter is a factor that cannot be split.
    _    An axis that is unrelated to any other.
    *    Any number of factors, lined up from the right.
    ^    Any number of factors that cannot be split, lined up from the right.
    ~    Any number of unrelated axes.
    #    An operand that gives the result's shape.
    +    After the last operand's term, it repeats that term for all further operands.

Operands without a term are taken whole. The last result's term also covers any further results.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from multi_gpu.partition.ir.layout import WHOLE, Layout, Need, Partial, Rows, Sizes, Split
from multi_gpu.partition.ir.sizes import Open, Size, broadcast, could_be_one
from multi_gpu.partition.ir.values import Node, Value
from multi_gpu.partition.rules.registry import RULES, SIZINGS, Shapes, entries

Term = Sequence[Hashable]
ONE = "one"  # This is the factor of an axis that a reduction keeps with size 1.


@dataclass
class Factors:
    """An equation, as the factor on each axis of each operand and result."""

    inputs: Sequence[Term]
    outputs: Sequence[Term]
    fixed: Collection[Hashable] = ()  # These factors cannot be split.
    # The result's layout when a factor that it lacks is split. None forbids such splits.
    reduction: Partial | None = Partial()  # noqa: RUF009
    # The factors on which an operand may have size 1, and is then broadcast.
    stretch: Collection[Hashable] = ()
    shape_operand: int | None = None

    def sizes(self, node: Node) -> dict[Hashable, list[Size]]:
        """Each factor's size in the operands that have it."""
        found: dict[Hashable, list[Size]] = defaultdict(list, {ONE: [1]})
        for value, term in zip(node.inputs, self.inputs, strict=False):
            for label, size in zip(term, value.dims if term else (), strict=True):
                found[label].append(size)
        found.pop(None, None)
        return found


def factors(op_types: str) -> Callable[[Callable[[Node], Factors]], Callable[[Node], Factors]]:
    def register(describe: Callable[[Node], Factors]) -> Callable[[Node], Factors]:
        for op_type in op_types.split():
            RULES[op_type] = lambda node: splits_from(describe(node), node)
            SIZINGS.setdefault(op_type, lambda node: _shapes_from(describe(node), node))
        return describe

    return register


def declare(equations: dict[str, str], broadcasts: bool = False) -> None:
    for equation, op_types in equations.items():
        factors(op_types)(functools.partial(parse, equation, broadcasts=broadcasts))


def parse(equation: str, node: Node, broadcasts: bool = False) -> Factors:
    left, right = equation.split("->")
    operands, results = left.rstrip("+").split(","), right.split(",")
    if left.endswith("+"):
        operands += operands[-1:] * (len(node.inputs) - len(operands))
    results += results[-1:] * (len(node.outputs) - len(results))
    inputs = [_term(*pair) for pair in zip(operands, node.inputs, strict=False)]
    outputs = [_term(*pair) for pair in zip(results, node.outputs, strict=True)]
    labels = [label for term in (*inputs, *outputs) for label in term if label]
    fixed = {label for label in labels if label[0].isupper() or label[0] == "^"}
    stated = operands.index("#") if "#" in operands else None
    stretch = {label for label in labels if broadcasts and label[0] == "*"}
    return Factors(inputs, outputs, fixed, stretch=stretch, shape_operand=stated)


def _term(text: str, value: Value) -> list[str | None]:
    term: list[str | None] = []
    for sign in text.strip("#"):
        many = [f"{sign}{place}" for place in range(value.rank - len(text) + 1, 0, -1)]
        labels = many if sign in "*^~" else [sign]
        term += [None if sign in "_~" else label for label in labels]
    return term


def splits_from(described: Factors, node: Node) -> Iterator[Split]:
    """One split for each factor that can be split."""
    sizes, result = described.sizes(node), node.outputs[0]
    terms = [*described.inputs, *[()] * (len(node.inputs) - len(described.inputs))]
    for label in dict.fromkeys(each for term in (*described.outputs, *terms) for each in term):
        repeats = any(list(term).count(label) > 1 for term in (*terms, *described.outputs))
        if label is None or label in described.fixed or repeats:
            continue
        outputs: list[Layout | None] = [
            Rows(term.index(label)) if label in term else described.reduction
            for term in described.outputs
        ]
        first = outputs[0]
        met = {
            *sizes.get(label, ()),
            *([result.dims[first.axis]] if isinstance(first, Rows) else ()),
        }
        met -= {1} if label in described.stretch else set()
        may_stretch = label in described.stretch and len(met) > 1 and any(map(could_be_one, met))
        if None in outputs or may_stretch or not met:
            continue
        needs: list[Need] = [
            Rows(term.index(label))
            if label in term and value.dims[term.index(label)] in met
            else WHOLE
            for value, term in zip(node.inputs, terms, strict=True)
        ]
        if described.shape_operand is not None and isinstance(first, Rows):
            needs[described.shape_operand] = Sizes(result.dims, first.axis)
        yield Split(needs, list(filter(None, outputs)), has_one_size=True)


def _shapes_from(described: Factors, node: Node) -> Shapes:
    if described.shape_operand is not None:
        return [entries(node.inputs[described.shape_operand])]
    sizes = {
        label: broadcast(met) if label in described.stretch else _simplest(met)
        for label, met in described.sizes(node).items()
    }
    return [[sizes.get(label) for label in term] for term in described.outputs]


def _simplest(equal: Sequence[Size]) -> Size:
    """Of sizes that must be equal, a known one, or else the one that can be measured first."""
    return min(equal, key=lambda size: size.factors[-1].serial if isinstance(size, Open) else -1)


def along(rank: int, *others: int) -> list[int | None]:
    """A term that has each axis's index as its factor. The axes in `others` are unrelated."""
    return [None if axis in others else axis for axis in range(rank)]
