"""Whole runs, with a stub in place of TensorFlow."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from packaging.version import Version

from gpu_matrix import cli
from gpu_matrix.environments import out_folder, resolving
from gpu_matrix.environments.backends import images
from gpu_matrix.environments.backends.docker_engine import Engine
from gpu_matrix.environments.backends.venvs import VenvBackend
from gpu_matrix.errors import BuildError, HostError
from gpu_matrix.matrix.run.cell import CellRun
from tests.gpu_matrix.conftest import BOTH, DOCKER

OWN_WORKLOAD = "workloads: [{name: own, file: own.py, data: {texts: texts}}]"


def write_own_workload(project):
    (project.folder / "own.py").write_text("")
    (project.folder / "texts").mkdir(mode=0o700)
    (project.folder / "texts" / "a").write_text("private")
    (project.folder / "texts" / "a").chmod(0o600)
    project.write_matrix(OWN_WORKLOAD, gpus=1)


def started_at(project):
    return {path.parent.name: path.stat().st_mtime_ns for path in project.out.glob("*/seen.json")}


def rerun_by(project, *arguments):
    before = started_at(project)
    assert project.run("--resume", *arguments) == 0
    return sorted(name for name, time in started_at(project).items() if before.get(name) != time)


def test_a_run_writes_the_summary_that_the_docs_promise(project, capsys):
    project.write_matrix(tests="fast")
    assert project.run() == 0

    summary = json.loads((project.out / "summary.json").read_text())
    assert (summary["schema"], summary["verdict"]) == (1, "pass")
    assert [cell["id"] for cell in summary["baselines"]] == ["tf2.22-plain"]
    expected = {"id": "tf2.22-gpu2", "tensorflow": "2.22", "gpus": 2, "backend": "venv"}
    expected |= {"simulated": True, "status": "passed", "epoch_seconds": [1.0, 1.0]}
    expected |= {"accuracy": 0.999, "weights_sha256": "same", "speedup": 2.0, "efficiency": 1.0}
    cell = summary["cells"][1]
    assert cell.items() >= expected.items()
    assert cell["tests"]["total"] == 1
    assert {label for label, path in cell["logs"].items() if (project.out / path).exists()} == {
        "benchmark",
        "tests",
    }
    output = capsys.readouterr().out
    assert "Backend: venv, because --backend venv was given" in output
    assert "Devices: simulated" in output


def test_every_cell_starts_from_the_weights_of_the_first(project):
    project.write_matrix(tensorflow="[2.20, 2.22]", gpus=1)
    assert project.run() == 0
    starts = {cell.provenance.initial_weights_sha256 for cell in project.results.values()}
    assert starts == {"drawn by tf2.20-plain"}


def test_newest_sets_the_newest_row_against_the_newest_releases(project, monkeypatch):
    latest = {"tensorflow": Version("2.22.1"), "keras": Version("3.16.0")}
    monkeypatch.setattr(resolving, "releases", lambda name, *_: [latest[name]])
    project.write_matrix(tensorflow="[2.20, 2.21]", gpus=1)
    assert project.run("--newest") == 0
    ran = [cell.id for cell in project.results.values()]
    assert ran == ["tf2.21-plain", "tf2.22.1-plain", "tf2.21-gpu1", "tf2.22.1-gpu1"]
    assert all("--newest" in cell.reproduce for cell in project.results.values())


def test_the_reproduce_command_reruns_one_cell_from_the_same_weights(project):
    write_own_workload(project)
    project.write_matrix(OWN_WORKLOAD, tensorflow="[2.20, 2.22]", gpus=1)
    assert project.run() == 0
    assert cli.main(shlex.split(project.results["gpu1-own"].reproduce)[1:]) == 0
    assert list(project.results) == ["plain-own", "gpu1-own"]
    assert project.results["gpu1-own"].provenance.initial_weights_sha256.endswith("2.20-plain-own")


@BOTH
def test_a_cell_reads_private_data_and_none_of_the_environment(project, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    write_own_workload(project)
    assert project.run() == 0
    seen = project.seen("gpu1-own")
    assert seen["data"] == {"texts": ["private"]}
    assert seen["variables"]["CUDA_VISIBLE_DEVICES"] == "-1"
    assert not [p for p in project.out.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


@DOCKER
def test_containers_are_confined_and_workers_reach_only_each_other(project):
    project.write_matrix("include: [{gpus: 1, workers: 3}]", gpus=1)
    assert project.run() == 0

    alone, chief = project.seen("gpu1"), project.seen("gpu1-w3")
    for seen in (alone, chief):
        assert seen["uid"] != 0
        assert int(seen["capabilities"], 16) == 0
        assert seen["read_only"] == [True, True]
    assert alone["routes"] == []
    assert chief["peers"] == ["1", "2"]
    assert project.results["gpu1-w3"].provenance.image_id.startswith("sha256:")
    assert project.results["gpu1-w3"].match
    assert project.leftovers() == []


def test_a_new_run_keeps_the_earlier_one_apart(project):
    project.out.mkdir()
    (project.out / "notes.txt").write_text("mine")
    assert project.run(gpu2="exit") == 1
    first = (project.out / "summary.json").read_text()
    assert project.run("--only", "*gpu1") == 0

    [earlier] = (project.out / "earlier").iterdir()
    assert (earlier / "summary.json").read_text() == first
    assert "last words" in (earlier / "tf2.22-gpu2" / "benchmark.log").read_text()
    assert not (project.out / "tf2.22-gpu2").exists()
    assert (project.out / "notes.txt").read_text() == "mine"


def test_a_second_run_in_the_same_folder_is_refused(project, capsys):
    with out_folder.hold(project.out):
        assert project.run() == 3
    assert "Another run is using" in capsys.readouterr().err
    assert not (project.out / "summary.json").exists()


def test_resume_runs_only_what_is_missing_or_stale(project):
    assert project.run(gpu2="exit") == 1
    assert rerun_by(project) == ["tf2.22-gpu2"]
    assert rerun_by(project) == []
    (project.out / "tf2.22-gpu1" / "result.json").write_text("{")
    assert rerun_by(project) == ["tf2.22-gpu1"]
    project.write_matrix("tolerance: 0.5\ntimeout: 1h")
    assert rerun_by(project) == []
    project.write_matrix("epochs: 7")
    assert rerun_by(project) == ["tf2.22-gpu1", "tf2.22-gpu2", "tf2.22-plain"]


def rewrite_provenance(project, facts, *cells):
    for cell in cells:
        path = project.out / cell / "result.json"
        result = json.loads(path.read_text())
        result["provenance"] |= facts
        path.write_text(json.dumps(result))


@pytest.mark.parametrize("fact", ["cpu", "cpu_generation"])
def test_resume_keeps_a_versions_cells_on_one_kind_of_processor(project, capsys, fact):
    assert project.run() == 0
    rewrite_provenance(project, {fact: "Other"}, "tf2.22-plain", "tf2.22-gpu1", "tf2.22-gpu2")
    assert rerun_by(project) == []
    (project.out / "tf2.22-gpu2" / "result.json").unlink()
    assert rerun_by(project) == ["tf2.22-gpu1", "tf2.22-gpu2"]
    assert re.search("tf2.22-gpu1 ran on .*Other.*, so it runs again", capsys.readouterr().out)
    rewrite_provenance(project, {fact: "Other"}, "tf2.22-gpu2")
    assert rerun_by(project) == ["tf2.22-gpu2"]
    rewrite_provenance(project, {"cpu_generation": None}, "tf2.22-gpu2")
    assert rerun_by(project) == []


@pytest.mark.parametrize("edited", ["own.py", "helper.py", "texts/a"])
def test_an_edit_to_a_workload_makes_its_cells_stale(project, edited):
    write_own_workload(project)
    assert project.run() == 0
    (project.folder / edited).write_text("changed = 1")
    assert rerun_by(project) == ["tf2.22-gpu1-own", "tf2.22-plain-own"]


@pytest.mark.parametrize(
    ("matrix", "arguments", "message"),
    [
        ("", ["--only", "tf9*"], "matches no cell"),
        ("", ["--profile", "full", "--data", "."], "lacks train-images-idx3-ubyte"),
        ("", ["--data", "nowhere"], "nowhere does not exist"),
        ("", ["--initial-weights", "."], "has no initial weights"),
        ("workloads: gone.py", [], "has no file"),
        ("", ["--out", "matrix.yaml"], "is not a folder"),
    ],
)
def test_bad_input_is_refused_before_anything_moves(project, capsys, matrix, arguments, message):
    project.out.mkdir()
    (project.out / "summary.json").write_text("earlier")
    project.write_matrix(matrix)
    assert project.run(*arguments) == 2
    assert message in capsys.readouterr().err
    assert (project.out / "summary.json").read_text() == "earlier"


def test_auto_says_why_it_is_not_docker_and_docker_fails(project, monkeypatch, capsys):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.folder.parent}/no.sock")
    assert project.run("--backend", "docker") == 3
    assert "--backend docker was given, but no Docker engine answers" in capsys.readouterr().err
    assert project.run("--backend", "auto") == 0
    assert project.summary.run.backend == "venv"
    assert project.summary.run.backend_reason.startswith("no Docker engine answers")


def test_an_engine_without_a_base_image_points_to_the_script(project, monkeypatch, capsys):
    class NoRegistry:
        def has_image(self, tag):
            return False

        def pull(self, tag):
            raise HostError("no such host")

    monkeypatch.setattr(Engine, "connect", NoRegistry)
    monkeypatch.setattr(images.shutil, "which", lambda tool: None)
    assert project.run("--backend", "docker") == 3
    assert "ci/build-base-image.sh" in capsys.readouterr().err


@DOCKER
def test_auto_leaves_an_engine_that_cannot_pass_the_gpus_on(project, three_gpus):
    project.write_matrix(gpus=1)
    assert project.run("--backend", "auto") == 0
    run = project.summary.run
    assert (run.backend, run.simulated) == ("venv", False)
    assert run.backend_reason.startswith("a container cannot be given this host's files and GPUs")
    assert project.containers() == []


def test_a_failed_build_fails_only_its_own_version(project, monkeypatch):
    prepare = VenvBackend.prepare

    def failing(self, software, log):
        if software.environment.series == "2.20":
            raise BuildError("no wheel")
        return prepare(self, software, log)

    monkeypatch.setattr(VenvBackend, "prepare", failing)
    project.write_matrix(tensorflow="[2.20, 2.22]", gpus=1)
    assert project.run() == 1
    assert project.statuses["gpu1"] == "passed"
    assert "tf2.20-gpu1: build failed: no wheel" in project.summary.reasons


def test_a_reason_cannot_control_the_terminal(project, monkeypatch, capsys):
    def failing(self, software, log):
        raise BuildError("no \x1b[2Jwheel")

    monkeypatch.setattr(VenvBackend, "prepare", failing)
    assert project.run() == 1
    output = capsys.readouterr().out
    assert "build failed, simulated, no wheel" in output and "\x1b" not in output


def test_require_gpu_never_simulates(project, capsys):
    assert project.run("--require-gpu") == 3
    assert "--require-gpu was given, but CUDA_VISIBLE_DEVICES leaves" in capsys.readouterr().err


def test_cells_get_exactly_their_gpus_or_are_skipped(project, three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    project.write_matrix("include: [{gpus: 1, workers: 2}]", gpus="[1, 2, 4]")
    assert project.run("--require-gpu") == 0

    folders = ("gpu1", "gpu2", "gpu1-w2", "gpu1-w2/worker-1")
    given = [project.seen(name)["variables"]["CUDA_VISIBLE_DEVICES"] for name in folders]
    assert given == ["GPU-bcc", "GPU-bcc,GPU-aaa", "GPU-bcc", "GPU-aaa"]
    assert "MULTI_GPU_SIMULATE" not in project.seen("gpu2")["variables"]
    assert project.results["gpu2"].provenance.driver == "570.86"
    assert not project.summary.run.simulated
    assert project.statuses["gpu4"] == "skipped"
    assert project.results["gpu4"].reason == "it needs 4 GPUs, and this host has 2"

    assert project.run("--only", "*gpu4") == 1
    assert project.summary.reasons[0].startswith("Nothing was compared")


def test_the_commit_is_recorded_and_results_do_not_make_it_dirty(project):
    def git(*arguments):
        author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *author, *arguments], text=True).strip()

    project.write_matrix(gpus=1)
    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "--message", "Start")
    project.run()
    assert (project.summary.run.commit, project.summary.run.dirty) == (git("rev-parse", "@"), False)
    project.write_matrix("seed: 1", gpus=1)
    project.run()
    assert project.summary.run.dirty


def test_initial_weights_are_kept_though_a_container_user_owns_them(project, monkeypatch):
    """Where Docker remaps users, the host may not change the mode of a file that a cell wrote."""
    chmod = Path.chmod

    def chmod_own_files(path, mode):
        if path.is_file() and path.stat().st_ino in written_by_cells:
            raise PermissionError(1, "Operation not permitted", str(path))
        chmod(path, mode)

    def keep(self):
        written_by_cells.update(file.stat().st_ino for file in project.out.glob("tf*/*.npz"))
        keep_initial_weights(self)

    written_by_cells, keep_initial_weights = set(), CellRun._keep_initial_weights
    monkeypatch.setattr(CellRun, "_keep_initial_weights", keep)
    monkeypatch.setattr(Path, "chmod", chmod_own_files)
    assert project.run() == 0
    [stored] = project.out.glob("initial-weights/*.npz")
    assert written_by_cells and stored.stat().st_mode & 0o777 == 0o644
