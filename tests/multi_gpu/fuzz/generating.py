"""The program of a seed."""

import random
from dataclasses import replace

from .ops import grow
from .programs import Block, Program, Setting, names_in
from .shrinking import without_dead_steps
from .subjects import batch
from .writer import Writer

# All uses share the rules, and a step is the cheapest way to them.
USES = {
    "step": 80,
    "fit": 3,
    "tape": 8,
    "between_outputs": 4,
    "tape_in_a_function": 2,
    "persistent_tape": 1.5,
    "nested_tapes": 1.5,
}


def program_of(seed, length=None, **settings):
    """`length` ops and the `settings` replace what the seed would choose."""
    chooser = random.Random(seed)
    rows = chooser.choice([2, 2, 3, 3, 4, 5, 6])
    sizes = [rows] * 3 + [2 * rows, 2, 3]
    devices = chooser.choice([2] * 16 + [3, 3, 4])
    setting = Setting(
        shape=(rows, *chooser.choices(sizes, k=chooser.choice([1, 1, 2, 2, 2, 3][: 10 - rows]))),
        use=chooser.choices(list(USES), list(USES.values()))[0],
        devices=devices,
        shards=devices + 1 if chooser.random() < 0.05 else None,
        grappler=chooser.random() < 0.1,
        seed=seed,
    )
    writer = Writer(chooser, *batch(setting.shape, seed))
    grow(writer, length or chooser.choice([2, 3, 4] * 6 + [5, 6, 10]))
    used = {name for step in writer.steps for name in names_in(step.source()) - {step.name}}
    # A result that others are computed from has a gradient with respect to it.
    results = [y.text for y in writer.pool[1:] if y.text not in used or chooser.random() < 0.2]
    call = Block("call", "m, x, ids", tuple(writer.steps), tuple(results))
    if setting.use == "step" and chooser.random() < 0.5:
        axes = range(chooser.random() < 0.7, len(setting.shape))
        setting = replace(setting, open_axes=tuple(a for a in axes if chooser.random() < 0.8))
    if settings.get("use", setting.use) == "step":
        setting = replace(setting, xla=chooser.random() < 0.05)
    return Program(replace(setting, **settings), without_dead_steps(call))
