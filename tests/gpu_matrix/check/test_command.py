"""The verdict, its wording and its exit code, from made-up reports of the two sides."""

import json
import re
import signal
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from gpu_matrix.check import command, preparing, timing, wording
from gpu_matrix.check.bisecting import Bisection
from gpu_matrix.check.records import load_check
from gpu_matrix.environments.backends import gpus
from gpu_matrix.environments.backends.base import Exit
from gpu_matrix.errors import ResultsError
from gpu_matrix.protocol import (
    SUSPECTS_FILE,
    Outcome,
    Progress,
    Report,
    Reproduction,
    SavedFile,
    Start,
)
from tests.gpu_matrix.check.conftest import FOLDER
from tests.gpu_matrix.made_up import MadeUpBackend, call, differs, ends

pytestmark = pytest.mark.fast

FIXTURES = Path(__file__).with_name("fixtures")
DENSE = differs("layer dense (Dense)")
CUT_OFF = ends(Outcome.CUT_OFF)
FIRST_STEP = Report(progress=Progress(1, "fit", "train.py:9", 1, 1, 8))


@pytest.fixture
def sides(monkeypatch):
    return MadeUpBackend(monkeypatch)


def press_ctrl_c(*_, **__):
    signal.raise_signal(signal.SIGINT)


def saves(outcome, detail="", number=2):
    saved = SavedFile(outcome, "a.h5", detail)
    return call(number=number, kind="save", line=12, steps=0, of=0, saved=saved)


@pytest.mark.parametrize(
    ("planned", "steps"), [(100_000, "1,208 of 100,008"), (None, "1,208 of an unknown number of")]
)
def test_the_verdicts_line_says_what_was_seen(check, sides, planned, steps):
    sides.follower = [call(), call(number=2, count=3, steps=1200, of=planned), ends()]
    found = check()
    seen = f"Seen: 4 calls, {steps} steps, and the script's end."
    assert (found.code, found.out.splitlines()[-1]) == (0, f"Verdict: SAME (identical). {seen}")
    assert found.out == (FOLDER / "check.txt").read_text() == wording.as_text(found.stored) + "\n"


def test_calls_with_the_same_result_share_a_line(check, sides):
    sides.follower = [call(number=n, line=n) for n in range(1, 11)]
    sides.follower += [call(differs(f"layer lstm_{n} (LSTM)"), number=n, line=20) for n in (11, 12)]
    sides.follower += [call(differs("layer dropout", random=True), number=13, line=1), ends()]
    found = check()
    same, changed, finding = found.out.splitlines()[2:5]
    assert same == (
        "fit at train.py:1, train.py:2, train.py:3 and 7 more (11 times): "
        "Other random numbers, as with another seed, in layer dropout."
    )
    assert changed.startswith("fit at train.py:20 (2 times): Different computation")
    assert "layer lstm_11 (LSTM)" in finding and "CHANGED (1 finding)" in found.out
    assert len(found.stored.fits) == 13


def test_a_finding_is_printed_and_stored_when_it_is_found(check, sides, capsys):
    early = []

    def look(_):
        early.extend([capsys.readouterr().err, load_check(FOLDER)])

    sides.follower = [call(DENSE, steps=1), look, call(DENSE), ends()]
    found = check()
    assert "Found: Step 1, layer output: different computation in layer dense" in early[0]
    assert [change.source for change in early[1].changes] == ["layer dense (Dense)"]
    assert (early[1].ended, found.stored.ended, found.code) == (False, True, 1)
    assert "Found:" not in found.err


def test_an_interrupted_check_keeps_its_finding_and_says_that_it_did_not_finish(check, sides):
    sides.follower = [call(DENSE, steps=1), call(DENSE, steps=5), press_ctrl_c]
    found = check()
    assert (found.code, len(found.stored.changes), found.stored.ending) == (130, 1, None)
    text = (FOLDER / "check.txt").read_text()
    assert "as the check did not finish" in text
    assert text.endswith("(1 finding). Seen: 1 call, 5 of 8 steps, but not the script's end.\n")


@pytest.mark.parametrize("while_resolving", [False, True])
def test_an_interrupted_check_leaves_no_file_that_says_same(
    check, sides, monkeypatch, while_resolving
):
    assert check().code == 0
    if while_resolving:
        monkeypatch.setattr(preparing, "resolve_sides", press_ctrl_c)
    sides.follower = [call(), press_ctrl_c]
    found = check()
    assert (found.code, found.stored, list(FOLDER.glob("check.*"))) == (130, None, [])


def test_an_interrupted_bisection_keeps_the_whole_check(check, sides, monkeypatch):
    monkeypatch.setattr(Bisection, "_locate", press_ctrl_c)
    sides.leader, sides.follower = [CUT_OFF], [ends(Outcome.CRASHED, 3, "TypeError: no")]
    found = check(name="bisect")
    assert (found.code, found.stored.changes[0].text) == (130, "TypeError: no")


def test_progress_is_shown(check, sides, monkeypatch):
    monkeypatch.setattr(command, "_PROGRESS_SECONDS", -1)
    sides.follower.insert(0, Report(progress=Progress(1, "fit", "train.py:9", 1, 1200, 5000)))
    assert "fit at train.py:9: step 1,200 of 5,000\n" in check().err


@pytest.mark.parametrize(
    ("options", "budget", "timeout"),
    [("", 120, 1800), ("--budget 1h", 3600, 10_800), ("--budget 20s --timeout 5m", 20, 300)],
)
def test_the_budget_reaches_both_sides_and_fits_in_the_timeout(
    check, sides, options, budget, timeout
):
    check(*options.split())
    given = [(request.limits.seconds, job.timeout_seconds) for job, request in sides.started]
    assert given == [(budget, timeout)] * 2


@pytest.mark.parametrize("budget", ["0", "-1", "soon", "1:30"])
def test_an_impossible_budget_is_refused(check, capsys, budget):
    with pytest.raises(SystemExit):
        check(f"--budget={budget}")
    assert "is not a time limit" in capsys.readouterr().err


SHORT = ends(Outcome.CRASHED, 14, "IndexError: 9", has_shortened=True)
UNSEEN = {
    "loop": (ends(Outcome.STOPPED, 21), [CUT_OFF], "Its loop at train.py:21 .* raise --budget"),
    "part": (ends(), [Report(not_compared="a thread"), ends()], "Not compared: a thread"),
    "ours": (CUT_OFF, [ends(Outcome.FAILED, 9, "gpu-matrix itself failed")], "itself failed"),
    "memory": (None, [Exit(128 + signal.SIGKILL)], "new environment: .* lack of memory"),
    "exit": (None, [Exit(0)], "it exited by itself"),
    "shortened": (SHORT, [SHORT], "train.py:14 with IndexError: 9. It may need the training"),
}


@pytest.mark.parametrize("case", UNSEEN)
def test_whatever_was_not_seen_makes_the_verdict_unknown(check, sides, case):
    leader, follower, words = UNSEEN[case]
    sides.leader, sides.follower = [leader], [call(), *follower]
    found = check()
    assert (found.code, found.stored.changes) == (3, [])
    assert re.search(words, found.out) and "Verdict: UNKNOWN" in found.out
    assert ("but not the script's end" in found.out) == (case != "part")


def test_a_finding_counts_though_a_loop_was_stopped(check, sides):
    sides.leader, sides.follower = [ends(Outcome.STOPPED, 21)], [call(DENSE), CUT_OFF]
    found = check()
    assert found.code == 1 and "Its loop at train.py:21" in found.out


def test_a_run_that_passes_its_timeout_names_the_option(check, sides, monkeypatch):
    monkeypatch.setattr("gpu_matrix.cli.arguments.parse_seconds", lambda _: -1)
    sides.leader = sides.follower = []
    found = check("--timeout", "1")
    assert found.code == 3 and "Raise --timeout" in found.out


@pytest.mark.parametrize(
    ("leader", "follower", "kind", "words"),
    [
        (CUT_OFF, ends(Outcome.CRASHED, 30, "KeyError: 'acc'"), "crash", "crashes at train.py:30"),
        (SHORT, ends(Outcome.CRASHED, 10, "KeyError: 'acc'"), "crash", "crashes at train.py:10"),
        (None, Exit(128 + signal.SIGSEGV), "crash", "SIGSEGV"),
        (
            CUT_OFF,
            ends(Outcome.PARTED, 9, "ends", other="calls fit"),
            "course",
            "it calls fit, and",
        ),
        (CUT_OFF, ends(), "course", "ends in the new environment before"),
    ],
)
def test_a_new_side_that_stops_by_itself_is_a_finding(check, sides, leader, follower, kind, words):
    sides.leader, sides.follower = [leader], [call(), follower]
    found = check()
    assert (found.code, [change.kind for change in found.stored.changes]) == (1, [kind])
    assert words in found.out and "Found: The script" in found.err


def test_a_crash_on_both_sides_is_no_finding_whichever_comes_first(check, sides):
    crash = ends(Outcome.CRASHED, 1, "ModuleNotFoundError: No module named 'pandas'")
    sides.leader, sides.follower = [None, None, crash], [crash]
    found = check()
    assert (found.code, found.stored) == (2, None)
    assert "or with another --old" in found.err and "Found:" not in found.err


@pytest.mark.parametrize(
    ("outcome", "code", "words"),
    [
        ("same", 0, "(2 times): a.h5 from the old environment loads in the new one, and"),
        ("fails", 1, "a.h5 that the old environment writes does not load.\n  Why."),
        ("differs", 1, "loads, but predicts other values"),
        ("not tried", 0, "cannot be read back there either: Why."),
    ],
)
def test_a_file_is_judged_by_how_it_loads(check, sides, outcome, code, words):
    sides.follower = [call(), saves(outcome, "Why."), saves(outcome, "Why.", number=3), ends()]
    found = check()
    assert (found.code, len(found.stored.changes)) == (code, code) and words in found.out


def test_the_search_for_a_reproducer_comes_last_and_its_file_is_written(check, sides):
    def answer(job):
        [suspect] = json.loads((job.work_dir / SUSPECTS_FILE).read_text())
        assert load_check(FOLDER).ended
        return Report(reproduction=Reproduction(0, suspect["source"], "K\na: 1", "K\na: 2"))

    sides.follower = [call(DENSE), ends(), answer]
    found = check()
    assert (FOLDER / "reproduce_1_dense.py").read_text() == "layer dense (Dense)"
    assert "reproduce_1_dense.py\n    old  a: 1\n    new  a: 2\n" in found.out


def test_a_side_that_needs_a_variable_starts_again_with_it(check, sides):
    def restart_once(job):
        wanted = {"TF_USE_LEGACY_KERAS": "1"}
        is_set = wanted.items() <= job.variables.items()
        return None if is_set else ends(Outcome.RESTART, variables=wanted)

    sides.follower.insert(0, restart_once)
    assert check().code == 0
    assert [job.variables["TF_USE_LEGACY_KERAS"] for job, _ in sides.started] == list("0001")


def fill_the_disk(job):
    job.log.write_text("OSError: [Errno 28] No space left on device")


@pytest.mark.parametrize(
    "last",
    [[ends(Outcome.CRASHED, 9, "OSError: No space left on device")], [fill_the_disk, Exit(1)]],
)
def test_a_full_disk_is_named_and_is_no_crash_of_the_script(check, sides, last):
    sides.leader, sides.follower = [CUT_OFF], [call(), *last]
    found = check()
    assert (found.code, found.stored) == (3, None)
    assert "The temporary disk" in found.err and "TMPDIR" in found.err


def test_a_check_of_version_1_claims_nothing_that_it_did_not_record():
    check = load_check(FIXTURES / "check-v1.json")
    text = wording.as_text(check)
    assert (
        "keras 3.13.2 -> 3.14.0" in text and "- model.keras from the old environment loads" in text
    )
    assert text.endswith("\nVerdict: CHANGED (1 finding).")
    check.changes, check.fits[0].explanation, check.fits[0].problem = [], None, "It stopped."
    text = wording.as_text(check)
    assert "fit at train.py:24: It stopped." in text and "Verdict: UNKNOWN" in text


def test_a_check_of_version_2_opens_and_one_of_a_later_version_is_refused(tmp_path):
    stored = FIXTURES / "check-v2.json"
    assert wording.verdict(load_check(stored)).endswith(" steps, and the script's end.")
    (tmp_path / "check.json").write_text(json.dumps(json.loads(stored.read_text()) | {"schema": 3}))
    with pytest.raises(ResultsError, match="reads up to 2"):
        load_check(tmp_path)


def take(*ratios):
    """Turns whose noise both sides share."""
    old = [0.1 * (1 + at % 5) for at in range(40)]
    return {
        "old": old,
        "new": [each * ratios[at * len(ratios) // 40] for at, each in enumerate(old)],
    }


@pytest.mark.parametrize(
    ("ratios", "options", "code", "words"),
    [
        ([1.25], [], 0, "train.py:9: 1.25× (1.20 to 1.30), 300 -> 375 ms."),
        ([1.25], ["--max-slowdown=1.1"], 1, "It takes 1.25 times as long (1.20 to 1.30)"),
        ([1.05], ["--max-slowdown=1.1"], 0, "Peak memory: 1 -> 1 GB."),
        ([0.5, 3], ["--max-slowdown=1.1"], 3, "this machine is too noisy"),
        ([0.5], ["--new-gpus=4"], 0, "share the same cores, so this is overhead"),
    ],
)
def test_a_slower_step_is_a_finding_only_past_the_limit(
    check, sides, monkeypatch, ratios, options, code, words
):
    for name in ("_WANTED_TURNS", "_MOST_SECONDS"):  # All turns count, however busy the machine.
        monkeypatch.setattr(timing, name, 10**6)
    sides.step_seconds = take(*ratios)
    found = check(*options)
    assert found.code == code and words in found.out and "speed-up" not in found.out


@pytest.mark.parametrize(("loaded_bytes", "early_starts"), [(10**8, 2), (10**10, 0)])
def test_the_timed_run_starts_during_the_comparison_unless_the_program_is_large(
    check, sides, loaded_bytes, early_starts
):
    seen = []
    sides.leader = [Report(start=Start(2, 10**8)), ends()]
    sides.follower = [
        Report(start=Start(3, loaded_bytes)),
        lambda _: seen.append(len(sides.started_for_timing)),
        FIRST_STEP,
        lambda _: seen.append(len(sides.started_for_timing)),
        call(),
        ends(),
    ]
    sides.step_seconds = take(1)
    assert "Time to the first step: 2.1 -> 3.1 s." in check().out
    assert (seen, len(sides.started_for_timing)) == ([0, early_starts], 2)


def test_the_timed_run_gets_the_variables_with_which_the_program_started_again(check, sides):
    def asks_for_a_variable(job):
        return ends() if "LATE" in job.variables else ends(Outcome.RESTART, variables={"LATE": "1"})

    start = Report(start=Start(1, 10**8))
    sides.leader, sides.follower = [start, ends()], [start, FIRST_STEP, call(), asks_for_a_variable]
    sides.step_seconds = take(1)
    assert check().stored.timing
    given = [job.variables.get("LATE") for job, _ in sides.started_for_timing]
    assert given == [None, None, None, "1"]


def test_a_limit_that_cannot_be_tested_is_not_passed(check, sides):
    found = check("--max-slowdown=1.1")
    assert found.code == 3 and "Not compared: the time of a step" in found.out


def test_a_reviewed_finding_is_accepted_and_a_larger_or_another_one_is_not(check, sides):
    sides.follower = [call(DENSE), ends()]
    assert check().code == 1
    entry = (FOLDER / "accept.toml").read_text().replace("say here why this is acceptable", "seen")
    Path("pyproject.toml").write_text(entry)
    found = check()
    assert found.code == 0 and "Accepted: seen" in found.out and "Verdict: ACCEPTED" in found.out
    Path("pyproject.toml").write_text(entry.replace("1.5", "0.4"))
    assert check().code == 1
    Path("pyproject.toml").write_text(entry)
    sides.follower = [call(DENSE, differs("layer other")), ends()]
    assert "CHANGED (1 finding)" in check().out


def test_an_accepted_crash_leaves_the_rest_unknown(check, sides):
    sides.leader, sides.follower = [CUT_OFF], [call(), ends(Outcome.CRASHED, 3, "TypeError: no")]
    check()
    entry = (FOLDER / "accept.toml").read_text()
    Path("pyproject.toml").write_text(entry.replace("say here why", "why"))
    assert check().code == 3


def test_names_from_the_program_stay_text_in_markdown_and_in_xml(check, sides):
    name = "layer <img src=x> [a](b) @all `c` ``` *d* ]]> \x1b[2J\x00 & | #1"
    sides.follower = [call(differs(name)), ends()]
    check()
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse((FOLDER / "summary.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {each.type for each in inline} <= {"text", "strong_open", "strong_close"}
    assert "<img src=x> [a](b) @all `c` ``` *d* ]]>" in "".join(each.content for each in inline)
    verdict, finding = ElementTree.parse(FOLDER / "junit.xml").iter("testcase")
    assert "<img src=x>" in finding.get("name") and verdict.find("failure") is not None


def test_each_side_gets_its_variables_and_devices_and_no_secret_is_shown(check, sides):
    options = ["--old-env=MODE=a", "--new-env=API_TOKEN=s3cret", "--new-gpus=4"]
    found = check(*options)
    old, new = (job.variables for job, _ in sides.started)
    assert (old["MODE"], old["MULTI_GPU_SIMULATE"], "API_TOKEN" in old) == ("a", "1", False)
    assert (new["API_TOKEN"], new["MULTI_GPU_SIMULATE"], "MODE" in new) == ("s3cret", "4", False)
    assert "on 1 simulated device with MODE=a against" in found.out
    assert not any("s3cret" in file.read_text() for file in FOLDER.iterdir())


@pytest.mark.parametrize(
    ("present", "counts", "given", "words"),
    [
        (4, "14", [1, 4], "on 4 GPUs"),
        (1, "01", [0, 1], "on the CPU against"),
        (2, "14", [0, 0], "Simulated"),
    ],
)
def test_real_gpus_are_used_if_there_are_enough(
    check, sides, monkeypatch, present, counts, given, words
):
    cards = [SimpleNamespace(uuid=f"GPU-{at}") for at in range(present)]
    monkeypatch.setattr(gpus, "visible_gpus", lambda: cards)
    monkeypatch.setattr(gpus, "lease", lambda cards, count, _: nullcontext(cards[:count]))
    found = check("--old-gpus", counts[0], "--new-gpus", counts[1])
    assert [len(job.gpus) for job, _ in sides.started] == given
    assert words in found.out and found.stored.simulated == (present == 2)
