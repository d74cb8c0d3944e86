"""The GitHub Action and the GitLab job, with their own steps run on a local pull request."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from ruamel.yaml import YAML

from tests.gpu_matrix.repositories import commit, git

ROOT = Path(__file__).parents[3]
ACTION = YAML(typ="safe").load(ROOT / "action.yml")
JOB = YAML(typ="safe").load(ROOT / "ci/gitlab-check.yml")["gpu-matrix-check"]
SETTINGS = '[tool.gpu-matrix]\nprogram = "train.py"\nargs = "--epochs 1"\n'


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_actions_steps_and_a_workflow_that_uses_it(tmp_path):
    """actionlint does not look into a composite action, so its steps become those of a workflow."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    [shown] = re.findall(
        r"(?s)```yaml\n(name: .*?)```", (ROOT / "docs/how-to/check-pull-requests.md").read_text()
    )
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    commit({"action.yml": (ROOT / "action.yml").read_text()}, tmp_path)
    folder = tmp_path / ".github/workflows"
    folder.mkdir(parents=True)
    YAML().dump(
        {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}}, folder / "steps.yml"
    )
    (folder / "user.yml").write_text(re.sub(r"\S+/keras-multi-gpu@\S+", "./", shown))
    linted = subprocess.run("actionlint", cwd=tmp_path, capture_output=True, text=True, check=False)
    assert linted.returncode == 0, linted.stdout + linted.stderr


@pytest.fixture
def pull_request(tmp_path, monkeypatch):
    """A shallow clone of the merge of a bump, and the tip of the branch that it goes into."""
    origin = shutil.copytree(ROOT / "examples/upgrade", tmp_path / "origin")
    commit({"pyproject.toml": SETTINGS}, origin)
    git("checkout", "-qb", "bump", folder=origin)
    commit({"requirements.txt": "tensorflow==2.22.0\nkeras==3.16.0\n"}, origin)
    git("checkout", "-q", "main", folder=origin)
    tip = commit({"README": "The branch has moved on."}, origin)
    git("checkout", "-qb", "merge", folder=origin)
    git("merge", "-q", "--no-edit", "bump", folder=origin)
    git("clone", "-q", "--depth=1", origin.as_uri(), tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    return tip


def shell(script, **variables):
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, env=os.environ | variables, check=False).returncode


def run_action(folder, **inputs):
    values = {f"inputs.{name}": each["default"] for name, each in ACTION["inputs"].items()}
    values |= {f"inputs.{name}": value for name, value in inputs.items()}
    values |= {"runner.temp": str(folder), "steps.python.outputs.python-path": sys.executable}
    runner = {
        "RUNNER_TEMP": str(folder),
        "GITHUB_ACTION_PATH": str(ROOT),
        "GITHUB_REF": "refs/pull/1/merge",
    }
    runner |= {
        "GITHUB_SHA": git("rev-parse", "HEAD"),
        "GITHUB_STEP_SUMMARY": str(folder / "summary.md"),
    }
    (folder / "summary.md").unlink(missing_ok=True)
    for step in (step for step in ACTION["runs"]["steps"] if "run" in step):
        own = {
            n: re.sub(r"\$\{\{ (.*?) \}\}", lambda f: values.get(f[1], ""), v)
            for n, v in step["env"].items()
        }
        if "Install" in step["name"] and (folder / "gpu-matrix-tool").exists():
            continue
        if code := shell(step["run"], **runner, **own):
            break
    return code, (folder / "summary.md").read_text()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_action_fails_a_bump_and_passes_it_once_it_is_accepted(pull_request, tmp_path):
    code, summary = run_action(tmp_path)
    result = tmp_path / "gpu-matrix/gpu-matrix-check/check"
    assert code == 1 and pull_request[:7] in summary and "layer dense (Dense)" in summary
    assert ElementTree.parse(result / "junit.xml").find(".//failure") is not None
    entry = (
        (result / "accept.toml").read_text().replace("say here why this is acceptable", "wanted")
    )
    Path("pyproject.toml").write_text(SETTINGS + entry)
    code, summary = run_action(tmp_path, arguments="--budget '1 min'")
    assert code == 0 and summary.startswith("## Verdict: ACCEPTED")
    code, summary = run_action(tmp_path, arguments="-m 'no such'")
    assert code == 2 and "    gpu-matrix: 'no such' is not the name of a module" in summary


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_gitlab_job_fails_a_bump_and_leaves_its_reports(pull_request):
    variables = {"CI_PROJECT_DIR": str(Path.cwd()), "GPU_MATRIX_INSTALL": str(ROOT)}
    variables |= {"CI_MERGE_REQUEST_DIFF_BASE_SHA": pull_request}
    variables["GPU_MATRIX_CACHE"] = JOB["variables"]["GPU_MATRIX_CACHE"].replace(
        "$CI_PROJECT_DIR", str(Path.cwd())
    )
    assert shell("\n".join([*JOB["before_script"], *JOB["script"]]), **variables) == 1
    assert shell("\n".join(JOB["after_script"]), **variables) == 0
    assert "layer dense (Dense)" in Path(JOB["artifacts"]["reports"]["junit"]).read_text()
    assert len(list(Path(JOB["cache"]["paths"][0]).glob("venvs/*/ready"))) == 2
