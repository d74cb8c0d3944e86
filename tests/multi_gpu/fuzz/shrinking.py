"""Cuts a failing program down for as long as it fails in the same way."""

import re
from dataclasses import replace

from .comparing import verdict_on
from .programs import names_in


def shrink(program, judge=verdict_on):
    kind = judge(program).kind
    while True:
        smaller = next((each for each in _smaller(program) if judge(each).kind == kind), None)
        if smaller is None:
            return program
        program = smaller


def _smaller(program):
    call, setting = program.call, program.setting
    # One value alone is the largest cut, and the earliest such value the best.
    cuts = [(step.name,) for step in call.steps]
    cuts += [tuple(y for y in call.results if y != dropped) for dropped in call.results]
    blocks = [replace(call, results=results) for results in cuts if results]
    for block in dict.fromkeys(map(without_dead_steps, [*blocks, *_bypassed(call)])):
        if len(block.source()) < len(call.source()):
            yield replace(program, call=block)
    for simple in ({"use": "step"}, {"shards": None}, {"devices": 2}, {"grappler": False}):
        if (simpler := replace(setting, **simple)) != setting:
            yield replace(program, setting=simpler)


def _bypassed(block):
    """The block with one step, at any depth, replaced by one of its operands."""
    for index, step in reversed(list(enumerate(block.steps))):
        before, after = block.steps[:index], block.steps[index + 1 :]
        for operand in sorted(set(re.findall(r"\b(?:v\d+|x)\b", step.expression))):
            yield _renamed(replace(block, steps=before + after), step.name, operand)
        for place, inner in enumerate(step.blocks):
            for smaller in _bypassed(inner):
                blocks = (*step.blocks[:place], smaller, *step.blocks[place + 1 :])
                yield replace(block, steps=(*before, replace(step, blocks=blocks), *after))


def _renamed(block, old, new):
    steps = tuple(
        replace(
            step,
            expression=re.sub(rf"\b{old}\b", new, step.expression),
            blocks=tuple(_renamed(inner, old, new) for inner in step.blocks),
        )
        for step in block.steps
    )
    return replace(block, steps=steps, results=tuple(new if y == old else y for y in block.results))


def without_dead_steps(block):
    wanted, kept = names_in(" ".join(block.results)), []
    for step in reversed(block.steps):
        if step.name in wanted:
            kept.append(replace(step, blocks=tuple(map(without_dead_steps, step.blocks))))
            wanted |= names_in(kept[-1].source())
    return replace(block, steps=tuple(reversed(kept)))
