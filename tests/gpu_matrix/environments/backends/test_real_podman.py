"""Whole runs on a Podman service of this file's own, with a stub in place of TensorFlow.

They use the first `podman` on PATH, and copy the base image from the machine's engine.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import docker
import pytest

from gpu_matrix import cli
from gpu_matrix.environments.backends.base import Exit
from gpu_matrix.environments.backends.container_spec import ContainerSpec
from gpu_matrix.environments.backends.docker_engine import Engine
from gpu_matrix.environments.backends.podman import Podman
from gpu_matrix.errors import BuildError
from gpu_matrix.matrix.run.host import MatrixHost
from tests.gpu_matrix.conftest import DOCKER, base_image_or_skip, build_stub, connect_or_skip
from tests.gpu_matrix.environments.backends.podman_service import USER, Service, podman_service
from tests.gpu_matrix.matrix.run.test_faults import wait_until

pytestmark = [
    pytest.mark.docker,
    pytest.mark.skipif(not shutil.which("podman"), reason="needs Podman"),
]
ROOTLESS_SERVICE = "GPU_MATRIX_TEST_ROOTLESS_SERVICE"
STUB_IMAGE = "gpu-matrix-test-stub"


@contextmanager
def service_with_stub(rootless):
    if subprocess.run(["unshare", "--mount", "--net", "true"], check=False).returncode:
        pytest.skip("needs root, to keep the service apart from the machine")
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), connect_or_skip()
        base = base_image_or_skip(source, folder / "base.log")
        with podman_service(shutil.which("podman"), folder, rootless) as service:
            client = docker.DockerClient(service.address)
            client.images.load(source._api.get_image(base))
            (folder / "stub").mkdir()
            build_stub(Engine(client), base, folder / "stub")
            yield service


@pytest.fixture(scope="module")
def service():
    if folder := os.environ.get(ROOTLESS_SERVICE):
        yield Service(Path(folder))
        return
    with service_with_stub(rootless=False) as rootful:
        yield rootful


@pytest.fixture
def engine(service, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", service.address)
    return Engine.connect()


@pytest.fixture
def stub_image():
    return STUB_IMAGE


@pytest.fixture
def describe(service, describe_gpus, tmp_path):
    (tmp_path / "containers.conf").write_text(f'[engine]\ncdi_spec_dirs = ["{service.cdi}"]')
    return lambda *names: describe_gpus(*names, file=service.cdi / "nvidia.yaml")


def assert_confined(seen):
    assert seen["uid"] == (os.getuid() or 65534)
    assert int(seen["capabilities"], 16) == 0
    assert seen["read_only"] == [True, True]
    assert seen["routes"] == []
    assert "https_proxy" not in seen["variables"]


@DOCKER
def test_each_cell_is_confined_and_has_exactly_its_gpus(project, three_gpus, describe, monkeypatch):
    describe("GPU-aaa", "GPU-bbb", "GPU-bcc")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    project.write_matrix("include: [{gpus: 1, workers: 2}]", gpus=2)
    assert project.run("--backend", "podman", "--require-gpu") == 0

    for folder, indices in {"gpu2": "02", "gpu1-w2": "2", "gpu1-w2/worker-1": "0"}.items():
        seen = project.seen(folder)
        assert_confined(seen)
        assert seen["devices"] == [f"gpu{index}" for index in indices]
        assert sorted(name[-1] for name in seen["variables"] if "CDI_GPU" in name) == list(indices)
    assert project.seen("gpu2")["variables"]["CUDA_VISIBLE_DEVICES"] == "GPU-bcc,GPU-aaa"
    assert project.seen("gpu1-w2")["peers"] == ["1"]
    run = project.summary.run
    assert (run.backend, run.backend_reason.split()[0]) == ("docker", "Podman")
    assert {path.stat().st_uid for path in project.out.rglob("*")} == {os.getuid()}
    assert project.leftovers() == []


@DOCKER
def test_each_fault_gets_its_status(project, monkeypatch):
    def job(host, cell, *arguments):
        made = make_job(host, cell, *arguments)
        return replace(made, timeout_seconds=1) if cell.id.endswith("gpu2") else made

    make_job = MatrixHost.job
    monkeypatch.setattr(MatrixHost, "job", job)  # Only the cell that hangs races the clock.
    project.write_matrix("memory: 128m\ninclude: [{gpus: 1, workers: 2}]")
    assert project.run(plain=None, gpu1="eat memory", gpu2="hang", **{"gpu1_w2/0": "segfault"}) == 1
    assert project.statuses == {
        "plain": "passed",
        "gpu1": "out_of_memory",
        "gpu2": "timeout",
        "gpu1-w2": "crashed",
    }
    assert project.results["gpu1-w2"].reason == "worker 0: it was killed by SIGSEGV"
    assert_confined(project.seen("plain"))
    assert project.leftovers() == []


@pytest.mark.parametrize("name", ["plain", "a,b:c"])
def test_each_container_may_write_to_its_folders(engine, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name).chmod(0o777)
    script = 'test -z "$(ls -A /root)" && touch /root/a /tmp/a /output/a /dev/shm/a'
    user = f"{USER}:{USER}"
    spec = ContainerSpec(STUB_IMAGE, ["sh", "-c", script], user, {}, {})
    container = engine.start(
        replace(spec, writable={"/output": tmp_path / name}, temporary=["/root"])
    )
    wait_until(lambda: engine.poll(container))
    assert engine.poll(container) == Exit(0)
    assert (tmp_path / name / "a").stat().st_uid == USER


@DOCKER
def test_no_cell_starts_without_its_gpus(project, three_gpus, describe, monkeypatch, capsys):
    file = describe("0", "1")
    assert (cli.main(["doctor"]), project.run()) == (3, 3)
    doctor, run = capsys.readouterr()
    assert f"engine {project.engine.version}, rootful, on {os.environ['DOCKER_HOST']}" in doctor
    assert f"cdi generate --output={file}" in doctor
    assert f"{file} lacks nvidia.com/gpu=GPU-bcc" in " ".join(run.split())

    describe("0", "1", "2")
    project.write_matrix(gpus=1)
    assert project.run() == 0
    assert project.seen("gpu1")["devices"] == ["gpu0"]

    # As a Podman would that drops the request.
    request = Podman._request
    monkeypatch.setattr(Podman, "_request", lambda *given: request(*given) | {"devices": []})
    assert project.run() == 3
    assert "Podman left out the GPUs" in capsys.readouterr().err
    assert project.leftovers() == []


@DOCKER
def test_a_service_that_does_not_see_this_hosts_files_is_refused(project, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")  # the service has one of its own
    assert project.run() == 3
    said = capsys.readouterr().err
    assert re.search("cannot be given this host's files .Podman .* /dev/shm/.*no such file", said)


def test_a_failed_build_is_told_in_the_words_of_its_step(engine, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {STUB_IMAGE}\nRUN echo no wheel $((6 * 7)); exit 1")
    with pytest.raises(BuildError, match=r"no wheel 42 \(see"):
        engine.build(tmp_path, "failing", {}, tmp_path / "build.log")


def test_rootless_podman_does_the_same():
    with service_with_stub(rootless=True) as service:
        home = service.folder / "home"
        # The user may read everything, since Python and the checkout can be in root's folders.
        may_read = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        command = [
            *("setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", *may_read),
            *(sys.executable, "-m", "pytest", __file__, "-k", "test_each"),
            *("-p", "no:cacheprovider", f"--basetemp={home}/tests"),
        ]
        variables = {ROOTLESS_SERVICE: str(service.folder), "HOME": str(home)}
        variables |= {"GPU_MATRIX_CACHE": str(home / "cache")}
        ran = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=False
        )
    assert (ran.returncode, " 4 passed" in ran.stdout) == (0, True), ran.stdout + ran.stderr
