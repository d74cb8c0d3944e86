"""Finding which layer or variable of one cell is which of the other.

Names and orders both change between Keras versions, so neither is trusted alone.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from math import prod
from typing import Any, TypeVar

Shape = tuple[int, ...]
_T = TypeVar("_T")


@dataclass(frozen=True)
class LayerFacts:
    key: str
    parent: str
    name: str
    shapes: tuple[Shape, ...]  # of its weights, sorted
    settings: str = ""  # a hash of its class and its configuration, without any name
    attribute: str = ""  # under which its parent holds it, if that is a class of the user's


@dataclass(frozen=True)
class VariableFacts:
    key: str
    group: str  # its layer; for an optimizer's variable, the optimizer and the weight it serves
    name: str
    shape: Shape
    label: str
    maker: str
    trainable: bool = False
    by_name_only: bool = False  # an optimizer's scalars, whose shape says nothing


def read_facts(
    layers: Sequence[dict[str, Any]], variables: Sequence[dict[str, Any]]
) -> tuple[list[LayerFacts], list[VariableFacts]]:
    """Read facts back from JSON, which has made lists of their shapes."""
    for layer in layers:
        layer["shapes"] = tuple(map(tuple, layer["shapes"]))
    for variable in variables:
        variable["shape"] = tuple(variable["shape"])
    return [LayerFacts(**each) for each in layers], [VariableFacts(**each) for each in variables]


def pair_trees(ours: Sequence[LayerFacts], theirs: Sequence[LayerFacts]) -> dict[str, str]:
    """Pair the layers inside two lists of outermost ones, as our keys to theirs."""

    def paired(own: Sequence[LayerFacts], other: Sequence[LayerFacts]) -> dict[str, str]:
        return {own[a].key: other[b].key for a, b in pair_layers(own, other).items()}

    our_children, their_children = _by_parent(ours), _by_parent(theirs)
    roots = {a.key: b.key for a, b in zip(our_children[""], their_children[""], strict=False)}
    pairs, pending = dict(roots), list(roots)
    for key in pending:
        pairs |= (inside := paired(our_children[key], their_children[pairs[key]]))
        pending += inside
    own, other = (
        [layer for layer in layers if layer.parent and not children[layer.key]]
        for layers, children in ((ours, our_children), (theirs, their_children))
    )
    # Layers that were moved into a block, or out of one, still come in the same order.
    innermost, flat = {layer.key for layer in other}, paired(own, other)
    weighted = [layer.key for layer in own if layer.shapes]
    by_tree, by_order = (sum(p.get(key) in innermost for key in weighted) for p in (pairs, flat))
    return roots | flat if by_order > by_tree else pairs


def _by_parent(layers: Sequence[LayerFacts]) -> defaultdict[str, list[LayerFacts]]:
    children = defaultdict(list)
    for layer in layers:
        children[layer.parent].append(layer)
    return children


def pair_layers(ours: Sequence[LayerFacts], theirs: Sequence[LayerFacts]) -> dict[int, int]:
    """Pair the layers inside one parent, as positions in `ours` to positions in `theirs`."""
    # Code that was renamed or reordered has other names, but the same layers in the same places.
    by_attribute = _pair_by(ours, theirs, [lambda layer: layer.attribute or id(layer)])
    for pairs in (by_attribute, {at: at for at in range(len(theirs))}):
        is_whole = len(pairs) == len(ours) == len(theirs)
        if is_whole and all(_is_alike(ours[a], theirs[b]) for a, b in pairs.items()):
            return pairs
    our_names, their_names = _ranked_names(ours), _ranked_names(theirs)
    if sorted(our_names) == sorted(their_names):
        return {position: their_names.index(name) for position, name in enumerate(our_names)}
    # A layer was added, dropped or swapped, and has shifted the numbering of those after it.
    if [layer.shapes for layer in ours] == [layer.shapes for layer in theirs]:
        return {position: position for position in range(len(ours))}
    pairs = {}
    matcher = SequenceMatcher(a=_outlines(ours), b=_outlines(theirs), autojunk=False)
    for _, start, end, their_start, their_end in matcher.get_opcodes():
        block = _pair_by(
            ours[start:end], theirs[their_start:their_end], [lambda layer: layer.shapes]
        )
        pairs.update({start + mine: their_start + other for mine, other in block.items()})
    return pairs


def pair_variables(
    ours: Sequence[VariableFacts], theirs: Sequence[VariableFacts]
) -> dict[int, int]:
    """Pair variables of the same group and size: by name where names agree, else in order."""

    def named(parts: int) -> Callable[[VariableFacts], Hashable]:
        return lambda facts: (facts.group, prod(facts.shape), *_stems(facts.name)[-parts:])

    def shaped(measure: Callable[[Shape], Hashable]) -> Callable[[VariableFacts], Hashable]:
        return lambda facts: (
            id(facts) if facts.by_name_only else (facts.group, measure(facts.shape))
        )

    return _pair_by(ours, theirs, [named(2), named(1), shaped(tuple), shaped(prod)])


def _pair_by(
    ours: Sequence[_T], theirs: Sequence[_T], traits: Sequence[Callable[[_T], Hashable]]
) -> dict[int, int]:
    """Pair the items that agree in the first trait, then the rest by the second, and so on."""
    pairs: dict[int, int] = {}
    for trait in traits:
        taken = set(pairs.values())
        waiting = defaultdict(list)
        for position, item in enumerate(theirs):
            if position not in taken:
                waiting[trait(item)].append(position)
        for position, item in enumerate(ours):
            if position not in pairs and waiting[trait(item)]:
                pairs[position] = waiting[trait(item)].pop(0)
    return pairs


def _is_alike(a: LayerFacts, b: LayerFacts) -> bool:
    return bool(a.settings) and (a.settings, a.shapes) == (b.settings, b.shapes)


def _split(name: str) -> tuple[str, int]:
    """Split "dense_3" into its stem and the number that Keras gave it."""
    numbered = re.fullmatch(r"(.*)_(\d+)", name)
    return (numbered[1], int(numbered[2])) if numbered else (name, -1)


def _stems(path: str) -> list[str]:
    return [_split(part)[0] for part in path.split("/")]


def _ranked_names(layers: Sequence[LayerFacts]) -> list[tuple[str, int]]:
    """Replace the 3 in "dense_3" by its rank, as it depends on what else was built before."""
    counts: Counter[str] = Counter()
    ranked = {}
    for position in sorted(range(len(layers)), key=lambda at: _split(layers[at].name)):
        stem, _ = _split(layers[position].name)
        ranked[position] = (stem, counts[stem])
        counts[stem] += 1
    return [ranked[position] for position in range(len(layers))]


def _outlines(layers: Sequence[LayerFacts]) -> list[Hashable]:
    return [(_split(layer.name)[0], layer.shapes) for layer in layers]
