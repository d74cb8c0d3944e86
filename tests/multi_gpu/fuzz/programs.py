"""A random program as lines of Python, so that a failure can be cut down, read and kept."""

import re
from dataclasses import dataclass
from textwrap import indent

from . import words


@dataclass(frozen=True)
class Step:
    """`name = expression`, after the functions in `blocks` and with what `setup` has built."""

    name: str
    expression: str
    setup: str = ""
    blocks: tuple["Block", ...] = ()

    def source(self):
        return "".join(block.source() for block in self.blocks) + (
            f"{self.name} = {self.expression}\n"
        )


@dataclass(frozen=True)
class Block:
    name: str
    parameters: str
    steps: tuple[Step, ...]
    results: tuple[str, ...]

    def source(self):
        body = "".join(step.source() for step in self.steps)
        body += f"return [{', '.join(self.results)}]\n"
        return f"def {self.name}({self.parameters}):\n{indent(body, '    ')}"

    def walk(self):
        for step in self.steps:
            for block in step.blocks:
                yield from block.walk()
            yield step


@dataclass(frozen=True)
class Setting:
    """How a program is run. `shape` is that of the input `x`, whose first axis is the batch."""

    shape: tuple[int, ...]
    use: str = "step"
    devices: int = 2
    shards: int | None = None
    grappler: bool = False
    seed: int = 0
    open_axes: tuple[int, ...] = ()
    """The axes of `x` whose sizes the trace of a step does not know."""
    xla: bool = False


@dataclass(frozen=True)
class Program:
    setting: Setting
    call: Block

    def source(self):
        setup = "".join(f"{step.setup}\n" for step in self.call.walk() if step.setup) or "pass\n"
        return f"def build(m):\n{indent(setup, '    ')}\n{self.call.source()}"

    def functions(self):
        scope = dict(vars(words))
        exec(self.source(), scope)
        return scope["build"], scope["call"]

    def as_test(self, name):
        """A test that needs `assert_same`, `Setting` and the names in `words`."""
        body = f"{self.source()}\nassert_same(build, call, {self.setting})\n"
        return f"def test_{name}():\n{indent(body, '    ')}"


def names_in(source):
    return set(re.findall(r"\bv\d+\b", source))
