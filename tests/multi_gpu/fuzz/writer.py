"""Writes a program line by line. Each line is run at once, which gives its shape and its size."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from . import words
from .programs import Block, Step
from .subjects import Subject, randomize

MOST_ELEMENTS = 400
MOST_AXES = 5
LARGEST = 8.0


class UnfitError(Exception):
    """An op does not apply to its operand."""


def require(condition):
    if not condition:
        raise UnfitError


@dataclass(frozen=True)
class Name:
    """A tensor of the program. Formatted, it is the variable's name."""

    text: str
    shape: tuple[int, ...]

    def __str__(self):
        return self.text

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)


class Writer:
    def __init__(self, random, x, ids):
        self.random, self.pick = random, random.choice
        self.rows = len(x)
        self.ids = Name("ids", ids.shape)
        self.pool = [Name("x", x.shape)]
        self.steps = []
        self.depth = 0
        self._scope = vars(words) | {"m": Subject(), "x": tf.constant(x), "ids": tf.constant(ids)}
        self._numbers = itertools.count(1)

    def let(self, expression, setup="", blocks=()):
        step = Step(f"v{next(self._numbers)}", expression, setup, tuple(blocks))
        exec(step.source(), self._scope)
        self.steps.append(step)
        return Name(step.name, tuple(self._scope[step.name].shape))

    def with_part(self, maker, expression):
        """A line that uses a layer or a weight, for which `{}` stands in `expression`."""
        part, model = f"m.p{next(self._numbers)}", self._scope["m"]
        exec(setup := f"{part} = {maker}", self._scope)
        randomize(model, 0)
        return self.let(expression.format(part), setup)

    def apply(self, op, x):
        """Add an op's result to the pool, or else leave no trace of the op."""
        count = len(self.steps)
        try:
            y = op(self, x)
            require(0 < y.size <= MOST_ELEMENTS and y.rank <= MOST_AXES)
            largest = np.abs(self._scope[y.text]).max()
            require(np.isfinite(largest))
        except UnfitError:
            del self.steps[count:]
            return None
        y = self.let(f"tf.sin({y})") if largest > LARGEST else y
        self.pool.append(y)
        return y

    @contextmanager
    def block(self, *samples):
        """Yields `finish(*results)`, which gives the block, and a parameter for each sample."""
        parameters = [Name(f"v{next(self._numbers)}", ()) for _ in samples]
        for index, sample in enumerate(samples):
            value = self._scope[parameters[index].text] = eval(str(sample), self._scope)
            parameters[index] = Name(parameters[index].text, tuple(value.shape))

        def finish(*results):
            name, listed = f"f{next(self._numbers)}", ", ".join(map(str, parameters))
            return Block(name, listed, tuple(self.steps), tuple(map(str, results)))

        outer = self.steps, self.pool, self.depth
        self.steps, self.pool, self.depth = [], list(self.pool), self.depth + 1
        try:
            yield finish, *parameters
        finally:
            self.steps, self.pool, self.depth = outer

    def chance(self, probability):
        return self.random.random() < probability

    def recent(self):
        return self.pick(self.pool[-2:] if self.chance(0.7) else self.pool)

    def size(self):
        """Mostly a size that can be mistaken for the batch's."""
        return self.pick([self.rows] * 4 + [2 * self.rows, 1, 2, 3])

    def axis(self, x, extra=0):
        require(x.rank + extra)
        return self.random.randrange(x.rank + extra)

    def signed(self, axis, rank):
        return axis - rank * self.chance(0.4)

    def noise(self, shape):
        return f"noise({tuple(shape)}, {self.random.randrange(100)})"

    def untied(self, x):
        """For ops that jump: offsets break the ties which rounding would otherwise decide."""
        return self.let(f"{x} + {self.noise(x.shape)}")

    def operand(self, shape):
        """A tensor of this shape: one that holds rows if there is one, a weight or a constant."""
        shape = tuple(shape)
        if (alike := [y for y in self.pool if y.shape == shape]) and self.chance(0.7):
            return self.pick(alike)
        if shape and shape[0] == self.rows and self.chance(0.4):
            return self.fitted(self.recent(), shape)
        if self.chance(0.6):
            return self.with_part(f"weight(m, {shape})", "tf.convert_to_tensor({})")
        return self.let(f"tf.constant({self.noise(shape)})")

    def fitted(self, x, shape):
        """`x` brought to `shape`, row by row where their first axes agree."""
        shape = tuple(shape)
        if x.shape == shape:
            return x
        lead = shape[0] if shape and x.shape[:1] == shape[:1] else 1
        mixing = self.noise((x.size // lead, math.prod(shape) // lead))
        return self.let(f"tf.reshape(tf.sin(tf.reshape({x}, [{lead}, -1]) @ {mixing}), {shape})")

    def indices(self, shape, low, high):
        """Integers from `low` to below `high` that depend on the data, some visibly in range."""
        span, shape = high - low, tuple(shape)
        shift = f" + {low}" if low else ""
        if shape == self.ids.shape and low <= 0 and self.rows <= high and self.chance(0.5):
            return self.ids
        if self.chance(0.2):
            scores = self.untied(self.fitted(self.recent(), (*shape, span)))
            return self.let(f"tf.argmax({scores}, {len(shape)}, i32){shift}")
        y = self.untied(self.fitted(self.recent(), shape))
        return self.let(
            self.pick(
                [
                    f"tf.cast(tf.sin(9 * {y}) ** 2 * {span - 0.001}, i32){shift}",
                    f"tf.cast(99 * {y}, i32) % {span}{shift}",
                    f"tf.clip_by_value(tf.cast({span} * {y}, i32), {low}, {high - 1})",
                ]
            )
        )
