"""The command with real sides that train, both forked from this interpreter.

Only the variable UPGRADED tells them apart.
"""

import re
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu_matrix.replay.explanation import Kind
from tests.gpu_matrix.check.conftest import NEW
from tests.gpu_matrix.forking import ForkingBackend
from tests.gpu_matrix.made_up import use_backend

PLANTED = Path(__file__).with_name("planted.py")


@pytest.fixture(scope="module")
def forking():
    with closing(ForkingBackend()) as backend:
        yield backend


@pytest.fixture
def timed(check, forking, monkeypatch):
    def start(jobs):
        [job] = jobs
        variables = {"UPGRADED": "1"} if job.software == NEW.software else {}
        return forking.start([replace(job, software=sys.executable, variables=variables)])

    nothing = dict.fromkeys(("prepare", "locate", "close"), lambda *_: "")
    use_backend(monkeypatch, SimpleNamespace(name="venv", start=start, **nothing))
    shutil.copy(PLANTED, "train.py")
    return lambda *arguments, budget="1h": check("--budget", budget, "--", *arguments)


@pytest.fixture
def planted(timed, untimed):
    return timed


def line_of(code):
    return next(n for n, line in enumerate(PLANTED.read_text().splitlines(), 1) if code in line)


def test_a_crash_in_the_new_environment_is_a_finding_with_its_error(planted):
    found = planted("crash")
    (change,) = found.stored.changes
    assert change.source.startswith(f"The script crashes at train.py:{line_of('model.fit(data')} ")
    assert change.text.startswith("TypeError") and "unexpected keyword" in change.text
    assert found.code == 1 and "Verdict: CHANGED (1 finding)" in found.out


def test_an_error_of_ours_is_not_blamed_on_the_script(planted):
    found = planted("our fault")
    assert (found.code, found.stored.changes) == (3, [])
    assert "gpu-matrix itself failed, with TypeError" in found.out


def test_data_that_differs_in_one_row_is_found_and_hides_neither_a_layer_nor_the_file(planted):
    layer, data, saved = planted("data and layer").stored.changes
    assert (data.source, layer.source) == ("the input data", "layer shift (Shift)")
    assert "validation" in data.text
    assert "predicts other values" in saved.source and "0.02" in saved.text


@pytest.mark.parametrize(("growth", "kind"), [("0", Kind.RANDOM_STREAM), ("1", Kind.COMPUTATION)])
def test_another_draw_of_the_data_passes_and_another_distribution_does_not(planted, growth, kind):
    found = planted("other draws", growth)
    (fit,) = found.stored.fits
    assert [(c.source, c.kind) for c in fit.explanation.causes] == [("the input data", kind)]
    assert found.code == int(growth)


def test_every_call_is_checked_and_the_repeats_of_a_line_count_together(planted):
    found = planted("trains on")
    calls = [(each.kind, each.count, each.explanation.kind) for each in found.stored.fits]
    assert calls == [("fit", 1, "identical"), ("predict", 3, "identical"), ("fit", 3, "identical")]
    assert found.code == 0 and "Seen: 7 calls, 21 of 21 steps, and the script's end" in found.out


def test_a_second_run_of_each_side_times_its_steps(timed):
    timing = timed("trains on").stored.timing
    assert timing.kind == "fit" and timing.turns >= 3
    assert timing.interval[0] < timing.ratio < timing.interval[1]
    assert min(timing.first_step_seconds) > max(timing.step_seconds)


def test_the_budget_shortens_a_fit_and_the_script_still_ends(planted):
    found = planted("many epochs", budget="0.5")
    assert found.code == 0
    assert re.search(r"Seen: 1 call, \d+ of 9,000,000 steps, and the script's end", found.out)
    assert found.stored.fits[0].steps >= 3


def test_a_loop_that_never_ends_is_stopped_and_named(planted):
    found = planted("endless loop", budget="0.5")
    assert found.code == 3 and f"Its loop at train.py:{line_of('train_on_batch')} " in found.out
