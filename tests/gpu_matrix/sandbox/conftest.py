"""Runs programs that need no TensorFlow in each kind of sandbox, through the real backends."""

import json
import sys
import textwrap
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from gpu_matrix.environments.backends import images
from gpu_matrix.environments.backends.base import Job, run_jobs
from gpu_matrix.environments.backends.venvs import VenvBackend
from gpu_matrix.environments.host import Host, scratch_for
from gpu_matrix.environments.options import HostOptions
from gpu_matrix.environments.programs import locate
from gpu_matrix.environments.script_files import find_files

CELL = """
import json, runpy, sys
from gpu_matrix.protocol import ScriptSpec
from gpu_matrix.sandbox import inside
try:
    runpy.run_path(str(inside.enter(ScriptSpec(**json.loads(sys.argv[1])))), run_name="__main__")
except OSError as error:
    print(inside.refusals(str(error)))
    raise
"""
FORBIDDING = """#!{python}
import errno, os, sys, seccompy
rules = seccompy.Filter()
for name in {calls}:
    rules.errno(name, errno.EPERM)
rules.load()
os.execv({python!r}, [{python!r}, *sys.argv[1:]])
"""


class Sandboxed:
    def __init__(self, kind, folder, host, monkeypatch):
        self.kind, self.host, self._monkeypatch = kind, host, monkeypatch
        self.user = folder / "user"  # holds all that must not change
        self.home, self.project = self.user / "home", self.user / "home/my project"
        self.project.mkdir(parents=True)
        self.log = folder / "log"
        monkeypatch.setenv("HOME", str(self.home))
        for name in ("KERAS_HOME", "XDG_CACHE_HOME", "HF_HOME"):
            monkeypatch.delenv(name, raising=False)

    def start_through(self, text):
        """Have this script start the sandbox's Python."""
        python = self.log.with_name(f"python{len(text)}")
        python.write_text(text)
        python.chmod(0o755)
        self._monkeypatch.setattr(sys, "executable", str(python))

    def forbid(self, *calls):
        self.start_through(FORBIDDING.format(python=PYTHON, calls=calls))

    def write(self, files):
        for name, content in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_bytes(content)

    def job(self, source, *arguments, network=False, **variables):
        self.write({"train.py": textwrap.dedent(source).encode()})
        spec, out = locate("train.py", self.project), self.host.out
        spec = replace(spec, arguments=[*map(str, arguments)])
        files = find_files(spec, out, network=network)
        work_dir = self.host.scratch / "work"
        work_dir.mkdir(exist_ok=True)
        return Job(
            software=SOFTWARE,
            arguments=["-c", CELL, json.dumps(asdict(files.spec))],
            variables=self.host.variables(onednn=True, legacy_keras=False) | variables,
            work_dir=work_dir,
            log=self.log,
            timeout_seconds=120,
            mounts=[self.host.code],
            sandbox=files.sandbox,
        )

    def run(self, source, *arguments, fails=False, **options):
        """The program's output. None of the user's files may have changed."""
        job = self.job(source, *arguments, **options)
        before = state(self.user)
        self.log.write_text("")
        outcome = run_jobs(self.host.backend, [job])
        assert state(self.user) == before
        assert (outcome.status != "passed") == fails, self.log.read_text()
        return self.log.read_text()


PYTHON = sys.executable
SOFTWARE = type("Software", (), {"name": "plain"})()


def state(folder):
    """A file's change time moves with its bytes, mode, owner, times, links and attributes."""
    entries = [folder, *folder.rglob("*")]
    return {each: (each.lstat().st_ctime_ns, each.lstat().st_size) for each in entries}


@pytest.fixture(scope="session")
def python_image(engine, base_image, tmp_path_factory):
    context = tmp_path_factory.mktemp("python")
    link = 'RUN ln -sf "$(command -v python3)" /usr/local/bin/python'
    (context / "Dockerfile").write_text(f"FROM {base_image}\n{link}\n")
    engine.build(context, "gpu-matrix-test-python", {}, context.parent / "python.log")
    return "gpu-matrix-test-python"


@pytest.fixture(params=["namespaces", "landlock", pytest.param("docker", marks=pytest.mark.docker)])
def sandbox(request, tmp_path, monkeypatch):
    kind = request.param
    if kind == "docker":
        image = request.getfixturevalue("python_image")
        monkeypatch.setattr(images, "ensure_image", lambda *arguments: image)

    def prepare(backend, software, log):
        backend._folders[software] = Path(sys.prefix)

    monkeypatch.setattr(VenvBackend, "prepare", prepare)
    monkeypatch.setattr("gpu_matrix.environments.backends.base._POLL_SECONDS", 0.02)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backend = "docker" if kind == "docker" else "venv"
    options = HostOptions(backend=backend, out=tmp_path / "out")
    with scratch_for(options.out) as scratch, closing(Host(options, scratch)) as host:
        host.prepare(SOFTWARE)
        made = Sandboxed(kind, tmp_path, host, monkeypatch)
        if kind == "landlock":
            made.forbid("unshare")
        yield made


def only(*kinds):
    return pytest.mark.parametrize("sandbox", kinds, indirect=True)
