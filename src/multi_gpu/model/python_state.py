"""The Python values that a model's call can read and change.

These are the attributes of its layers, what those hold, and what the user's code takes from
closures, globals, classes and modules. While none of them changes, a trace of the call stays valid.
"""

import argparse
import collections
import dis
import functools
import itertools
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.compat import keras
from multi_gpu.compat.introspection import is_trackable, refill, unproxied
from multi_gpu.compat.models import FRAMEWORKS

PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic)
_RECORDS = (
    keras.regularizers.Regularizer,
    keras.losses.Loss,
    tf.Module,
    SimpleNamespace,
    argparse.Namespace,
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CALLED_BY_KERAS = {"__call__", "call", "compute_mask", "__getattr__", "__getitem__"}
# Code that uses one of these names reads or changes things outside Python, so it must always run.
_OUTSIDE = {"print", "open", "input", "time", "datetime", "os", "logging", "secrets", "uuid"}
_UNSET = object()


@dataclass
class Place:
    """One mutable object, with the items that it held when the state was recorded."""

    read: Callable[[], Sequence[Any]]
    write: Callable[[Sequence[Any]], None] | None
    items: Sequence[Any]

    def has_changed(self) -> bool:
        now = self.read()
        if len(now) != len(self.items):
            return True
        return not (all(map(operator.is_, now, self.items)) or all(map(_same, now, self.items)))


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, (*PLAIN_VALUES, tf.TensorShape)) and bool(one == other)


class PythonState:
    def __init__(self, *roots: Any) -> None:
        self.places: list[Place] = []
        self._sees_all = True
        # Classes and modules count only for the attributes that the code names.
        self._names = set(_CALLED_BY_KERAS)
        self._spaces: dict[int, tuple[Any, set[str]]] = {}
        seen: dict[int, Any] = {}  # This keeps the objects alive, so that no id is reused.
        pending = list(roots)
        while pending or (pending := self._named_attributes()):
            item = pending.pop()
            if not isinstance(item, PLAIN_VALUES) and id(item := unproxied(item)) not in seen:
                seen[id(item)] = item
                pending += self._visit(item)

    def changed_places(self) -> Iterator[Place]:
        return filter(Place.has_changed, self.places)

    def is_current(self) -> bool:
        """Whether every value is certain to be as it was when the state was recorded."""
        return self._sees_all and not any(self.changed_places())

    def restore(self) -> None:
        for place in self.changed_places():
            if place.write is not None:
                place.write(place.items)

    def _add(
        self,
        read: Callable[[], Sequence[Any]],
        write: Callable[[Sequence[Any]], None] | None = None,
    ) -> list[Any]:
        self.places.append(Place(read, write, read()))
        return list(self.places[-1].items)

    def _visit(self, item: Any) -> list[Any]:
        """Record one object, and return the objects that it holds."""
        if isinstance(item, type | ModuleType):
            for space in getattr(item, "__mro__", [item]):
                if _is_users(getattr(space, "__module__", space.__name__)):
                    self._spaces.setdefault(id(space), (space, set()))
            return []
        if isinstance(item, FunctionType):
            return self._visit_function(item)
        if isinstance(item, CellType):
            return self._add(functools.partial(in_cell, item), functools.partial(_to_cell, item))
        if isinstance(item, np.ndarray):
            self._add(lambda: (item.shape, item.tobytes()))
        elif isinstance(item, _GENERATORS) and not isinstance(item, random.SystemRandom):
            self._add(lambda: (pickle.dumps(item),))
        elif isinstance(item, Iterator | random.SystemRandom):
            self._sees_all = False
        held = [*self._contents(item), *_callables_behind(item)]
        if isinstance(item, keras.layers.Layer):
            held += [type(item), *self._add_in_any_order(vars(item))]
        elif isinstance(item, _RECORDS) or _is_users(type(item).__module__):
            held += [type(item), getattr(item, "__dict__", None)]
        elif isinstance(item, list) and is_trackable(item):
            # TensorFlow's stand-in for a list keeps its items in an attribute.
            held.append(vars(item))
        return held

    def _add_in_any_order(self, attributes: dict[str, Any]) -> list[Any]:
        """Records attributes without their order, which Keras 2 changes whenever it sets one."""
        names, unset = list(attributes), itertools.repeat(_UNSET)
        return self._add(
            lambda: (*map(attributes.get, names, unset), len(attributes)),
            lambda items: refill(dict, attributes, list(zip(names, items[:-1], strict=True))),
        )

    def _contents(self, item: Any) -> list[Any]:
        if isinstance(item, dict):
            return self._add(
                lambda: (*dict.keys(item), *dict.values(item)),
                lambda items: refill(dict, item, _pairs(items)),
            )
        for kind in (list, set, collections.deque):
            if isinstance(item, kind):
                members: Callable[[Any], Iterable[Any]] = kind.__iter__
                return self._add(
                    lambda: tuple(members(item)),  # noqa: B023
                    functools.partial(refill, kind, item),
                )
        return list(item) if isinstance(item, tuple) else []

    def _visit_function(self, function: FunctionType) -> list[Any]:
        held = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        space = function.__globals__
        # A library's decorator may wrap a function of the user's.
        if not _is_users(space.get("__name__")):
            return [getattr(function, "__wrapped__", None)]
        attributes, global_names = _names_in(function.__code__)
        self._names |= attributes
        for name in global_names:
            value = space.get(name)
            origin = getattr(value, "__module__", None) or getattr(value, "__name__", None)
            if (origin if name in space else name) in _OUTSIDE:
                self._sees_all = False
        return held + self._add_names(space, sorted(global_names), space.__setitem__)

    def _named_attributes(self) -> list[Any]:
        found = []
        for space, done in self._spaces.values():
            if names := (self._names & vars(space).keys()) - done:
                done |= names
                found += self._add_names(
                    vars(space), list(names), functools.partial(setattr, space)
                )
        return found

    def _add_names(
        self, space: Mapping[str, Any], names: list[str], put: Callable[[str, Any], None]
    ) -> list[Any]:
        def write(items: Sequence[Any]) -> None:
            for name, value in zip(names, items, strict=True):
                if value is not _UNSET and space.get(name, _UNSET) is not value:
                    put(name, value)

        return self._add(lambda: [space.get(name, _UNSET) for name in names], write)


def global_draws() -> bytes:
    """A value that changes whenever NumPy's or Python's global generator is used."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in FRAMEWORKS


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All the names that some code uses, and those of them that are globals."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return (
        frozenset(code.co_names).union(*(names for names, _ in inner)),
        frozenset(own).union(*(names for _, names in inner)),
    )


def _callables_behind(item: Any) -> list[Any]:
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    return [item.fget] if isinstance(item, property) else []


def _pairs(items: Sequence[Any]) -> list[tuple[Any, Any]]:
    half = len(items) // 2
    return list(zip(items[:half], items[half:], strict=True))


def in_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The cell is still empty.
        return []


def _to_cell(cell: CellType, items: Sequence[Any]) -> None:
    for item in items:
        cell.cell_contents = item
