"""What Docker is asked for. The SDK drops a misspelt keyword, so these read what it sends."""

import json
from dataclasses import replace
from hashlib import sha256

import docker
import pytest

from gpu_matrix.environments.backends import podman
from gpu_matrix.environments.backends.docker_engine import Engine
from gpu_matrix.errors import BuildError, HostError
from tests.gpu_matrix.environments.backends.conftest import DOCKERS, SPEC, USERS


def test_a_container_asks_for_its_gpus_by_id(serve):
    server = serve(DOCKERS, "Engine")
    Engine.connect().start(replace(SPEC, gpu_ids=["GPU-b", "GPU-a"]))
    [(_, body)] = server.created
    host = body["HostConfig"]
    [request] = host["DeviceRequests"]
    assert (request["DeviceIDs"], request["Count"]) == (["GPU-b", "GPU-a"], 0)
    assert request["Capabilities"] == [["gpu"]]
    assert host["ShmSize"] == 2**30
    assert host["Ulimits"] == [{"Name": "memlock", "Soft": -1, "Hard": -1}]
    assert "CUDA_VISIBLE_DEVICES=GPU-b,GPU-a" in body["Env"]  # WSL2 hands over every GPU.


@pytest.mark.parametrize(("socket", "name"), [(DOCKERS, "Engine"), (USERS, "Podman Engine")])
def test_an_engine_that_may_not_lift_the_memlock_limit_keeps_it(serve, describe_gpus, socket, name):
    server = serve(socket, name, rootless=True)
    describe_gpus("GPU-a")
    engine, spec = Engine.connect(), replace(SPEC, gpu_ids=["GPU-a"])
    server.refusals.append("error setting rlimit type 8: operation not permitted")
    engine.start(spec)
    assert ["memlock" in json.dumps(body) for _, body in server.created] == [True, False]
    server.refusals.append("error setting rlimit type 7: operation not permitted")
    with pytest.raises(HostError, match="rlimit type 7"):
        engine.start(spec)


@pytest.mark.parametrize(("rootless", "user"), [(False, "7:7"), (True, "0:0")])
def test_a_cell_runs_as_the_id_that_stands_for_the_user(serve, rootless, user):
    server = serve(DOCKERS, "Engine", rootless=rootless)
    engine = Engine.connect()
    engine.start(SPEC)
    [(_, body)] = server.created
    assert (body["User"], body["HostConfig"]["CapDrop"]) == (user, ["ALL"])
    assert not engine.remaps_users


def test_selinux_lets_a_container_read_its_mounts(serve):
    server = serve(DOCKERS, "Engine")
    Engine.connect().start(SPEC)
    assert "label=disable" in server.created[0][1]["HostConfig"]["SecurityOpt"]


@pytest.mark.parametrize("event", [{"errorDetail": {"message": "no luck"}}, {"error": "no luck"}])
def test_a_failed_build_or_pull_is_read_from_either_field(serve, tmp_path, event):
    serve(DOCKERS, "Engine").event = event
    engine = Engine.connect()
    (tmp_path / "Dockerfile").write_text("FROM scratch")
    with pytest.raises(BuildError, match="no luck"):
        engine.build(tmp_path, "tag", {}, tmp_path / "new folder" / "log")
    with pytest.raises(HostError, match="Docker refused: no luck"):
        engine.pull("tag")


def test_rootless_docker_is_found_through_its_context(serve, tmp_path, monkeypatch):
    """Its installer sets a context and no DOCKER_HOST. The SDK reads contexts from 7.2 on."""
    address = f"unix://{podman.ROOTFUL_SOCKET.with_name('rootless.sock')}"
    serve("rootless.sock", "Engine", rootless=True)
    meta = tmp_path / "contexts/meta" / sha256(b"rootless").hexdigest() / "meta.json"
    meta.parent.mkdir(parents=True)
    endpoints = {"docker": {"Host": address, "SkipTLSVerify": False}}
    meta.write_text(json.dumps({"Name": "rootless", "Metadata": {}, "Endpoints": endpoints}))
    (tmp_path / "config.json").write_text('{"currentContext": "rootless"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setattr(docker, "from_env", docker.DockerClient.from_env)
    assert Engine.connect().address == address
