"""A seeded slice of the fuzzer, and proof that it notices and shrinks. `nox -s fuzz` runs more."""

from dataclasses import replace

import pytest
import tensorflow as tf

from multi_gpu.model import tracing
from multi_gpu.partition.ir.layout import WHOLE, Rows, Split
from multi_gpu.partition.rules import RULES

from . import comparing, words
from .comparing import compare, fuzzing, verdict_on
from .generating import USES, program_of
from .programs import Block, Program, Setting, Step
from .shrinking import shrink


def assert_all_pass(programs):
    with fuzzing():
        compared = []
        for program in programs:
            verdict = verdict_on(program)
            assert not verdict.is_fault, f"{verdict}\n{shrink(program).as_test('found')}"
            compared.append(verdict.kind in ("same", "as_graph"))
    # A program that nothing can run, or that one device runs, shows nothing.
    assert sum(compared) >= 0.7 * len(compared)


@pytest.mark.parametrize("first", [0, 25, 50])
def test_random_programs_give_what_they_give_unwrapped(first):
    assert_all_pass(map(program_of, range(first, first + 25)))


@pytest.mark.parametrize("use", [use for use in USES if use not in ("step", "fit")])
def test_every_use_of_a_tape_is_tried(use):
    assert_all_pass(program_of(seed, use=use) for seed in (100, 101))


@pytest.mark.parametrize("count", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_long_programs_train_as_on_one_device(count):
    programs = (program_of(seed, 24, use="fit", grappler=True) for seed in range(count))
    assert_all_pass(programs)


@pytest.fixture
def wrong_cumsum(monkeypatch, all_devices):
    if all_devices < 2:
        pytest.skip("one shard hides a wrong split")
    monkeypatch.setitem(RULES, "Cumsum", lambda node: [Split([Rows(0), WHOLE], [Rows(0)])])


def chain(*expressions):
    steps = [Step(f"v{index + 1}", text) for index, text in enumerate(expressions)]
    call = Block("call", "m, x, ids", tuple(steps), (steps[-1].name,))
    return Program(Setting((4, 3), use="tape", devices=3), call)


@pytest.mark.usefixtures("wrong_cumsum")
def test_a_failure_shrinks_to_a_test_that_fails_until_the_rule_is_right(monkeypatch):
    with fuzzing():
        small = shrink(chain("tf.sin(x)", "v1 * x", "tf.cumsum(v2, 0)", "tf.tanh(v3)"))
    assert small.call.steps == (Step("v3", "tf.cumsum(x, 0)"),)
    assert small.setting == Setting((4, 3))
    scope = vars(words) | {"assert_same": comparing.assert_same, "Setting": Setting}
    exec(small.as_test("found"), scope)
    with pytest.raises(AssertionError, match="differs"):
        scope["test_found"]()
    monkeypatch.undo()
    scope["test_found"]()


@pytest.mark.usefixtures("wrong_cumsum")
@pytest.mark.parametrize("use", USES)
def test_every_use_notices_a_wrong_rule(use):
    program = chain("tf.cumsum(x, 0)")
    with fuzzing():
        assert verdict_on(replace(program, setting=Setting((4, 3), use))).kind == "differs"


def test_matrix_work_that_is_neither_spread_nor_announced_is_a_fault(monkeypatch, all_devices):
    if all_devices < 2:
        pytest.skip("one device has nothing to spread")
    program = replace(chain("tf.sin(x) @ noise((3, 3), 0)"), setting=Setting((4, 3)))
    monkeypatch.delitem(RULES, "MatMul")
    with fuzzing():
        assert verdict_on(program).kind == "same"
        monkeypatch.setattr(tracing, "cause_of_imbalance", lambda *_: None)
        assert verdict_on(program).kind == "unspread"


def test_zeros_do_not_pass_for_a_missing_gradient(monkeypatch):
    def with_zeros(model, *_):
        return lambda inputs, training: [model(inputs)[0] + 0 * model.idle]

    def build(m):
        m.idle = words.weight(m, ())

    monkeypatch.setattr(comparing, "to_multi_gpu", with_zeros)
    with fuzzing():
        verdict = compare(build, lambda m, x, ids: [tf.sin(x)], Setting((4, 3), "tape"))
    assert verdict.kind == "differs"
    assert verdict.detail.endswith("for None")


def test_a_seed_always_gives_the_same_program():
    with fuzzing():
        assert program_of(7) == program_of(7) != program_of(8)
