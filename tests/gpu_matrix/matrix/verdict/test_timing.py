import itertools
import random

import pytest

from gpu_matrix.matrix.records import Turn
from gpu_matrix.matrix.report import layout, text
from gpu_matrix.matrix.verdict.comparison import compare
from tests.gpu_matrix.matrix.report.samples import result, summary


def timed(gpus=1, work=1.0, wait=0.0, host=1.0, load=1.0, jitter=0.02, serial=0.0):
    """`host` slows two cores, and `load` takes them away for part of the time, the second first."""
    one_thread, both_threads = max(1, load / 2), load / 2
    stretch = 2 * (serial * one_thread + (1 - serial) * both_threads)
    noise = random.Random(f"{gpus} {work} {wait} {host} {load}")
    turns = [
        Turn(
            steps=4,
            seconds=(work * host * stretch + wait) * noise.lognormvariate(0, jitter),
            cpu_seconds=2 * work * host * noise.lognormvariate(0, 0.02),
            reference_runs=1,
            reference_seconds=0.2 * host * load,
            reference_cpu_seconds=0.4 * host,
            serial_seconds=0.1 * host * one_thread,
            serial_cpu_seconds=0.1 * host,
        )
        for _ in range(32)
    ]
    return result(gpus=gpus, seconds=work * host * stretch + wait, turns=turns)


@pytest.mark.parametrize(
    ("after", "is_slower"),
    [
        ({"host": 1.3}, False),
        ({"load": 1.8}, False),
        ({"work": 1.05}, False),
        ({"work": 1.2}, True),
        ({"work": 1.2, "host": 0.8}, True),
        ({"work": 1.2, "load": 1.8}, True),
        ({"wait": 0.2}, True),
    ],
)
def test_compare_tells_a_slower_step_from_a_slower_host(after, is_slower):
    [change] = compare(summary([timed()]), summary([timed(**after)]))
    assert bool(change.problems) == is_slower


@pytest.mark.parametrize("serial", [0, 0.4, 1])
@pytest.mark.parametrize(("before", "after"), list(itertools.permutations([1, 2, 5], 2)))
def test_a_change_of_load_is_no_slowdown_however_parallel_the_step(serial, before, after):
    [change] = compare(*(summary([timed(load=load, serial=serial)]) for load in (before, after)))
    assert not change.problems


def test_a_step_that_got_more_of_a_crowded_host_than_its_reference_is_not_slower_later():
    crowded = timed(load=4)
    for turn in crowded.turns:
        turn.seconds /= 1.3
    assert not compare(summary([crowded]), summary([timed()]))[0].problems


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_a_serial_step_that_waits_is_caught_though_the_load_changed(before, after):
    runs = timed(load=before, serial=1), timed(load=after, serial=1, wait=0.4)
    assert compare(*(summary([run]) for run in runs))[0].problems


def test_a_speed_up_is_free_of_drift_and_has_an_interval():
    steady, drifted = (summary([timed(0), timed(2, work=0.5, host=host)]) for host in (1, 1.6))
    low, high = steady.cells[0].speedup_interval
    assert 1.85 < low < 2 < high < 2.15
    assert not [remark for remark in layout.remarks(steady) if "noisy" in remark]
    assert drifted.cells[0].speedup == pytest.approx(2, rel=0.02)
    assert drifted.cells[0].speedup_interval[0] < low - 0.1


def test_the_report_says_when_the_host_was_too_noisy():
    run = summary([timed(0), timed(2, jitter=0.6)])
    assert "The host was too noisy to tell the speed-up of 1 cell." in layout.remarks(run)
    assert "noisy" in text.speedup(run.cells[0])


def test_another_release_of_this_library_may_change_the_bits():
    before, after = summary([result()]), [result(accuracy=0.961)]
    assert compare(before, summary(after))[0].problems
    assert not compare(before, summary(after, tool_version="9.0"))[0].problems
