"""Which engine is found, and what Podman is asked for. The engines are stand-ins on sockets."""

from dataclasses import replace
from pathlib import Path

import pytest

from gpu_matrix.environments.backends import choose_backend, podman, podman_guard
from gpu_matrix.environments.backends.docker_engine import Engine
from gpu_matrix.errors import EngineLostError, HostError
from tests.gpu_matrix.environments.backends.conftest import DOCKERS, SPEC, SYSTEMS, USERS


def test_docker_comes_first_then_the_users_podman_then_the_systems(serve):
    with pytest.raises(HostError, match="no Docker engine answers"):
        Engine.connect()
    for socket, name in ((SYSTEMS, "Podman"), (USERS, "Podman"), (DOCKERS, "Docker")):
        server = serve(socket, "Podman Engine" if name == "Podman" else "Engine")
        engine = Engine.connect()
        assert (engine.name, engine.address) == (name, f"unix://{server.server_address}")
    assert Engine.connect_to_podman().address.endswith(USERS)


def test_a_socket_that_was_left_behind_is_named_and_passed_over(serve):
    podman.standard_sockets()[0].touch()
    with pytest.raises(HostError, match=f"{USERS}: Connection refused"):
        Engine.connect()
    serve(SYSTEMS)
    assert Engine.connect().address.endswith(SYSTEMS)


def test_no_engine_takes_the_place_of_the_one_that_docker_host_names(serve, monkeypatch, tmp_path):
    serve(USERS)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{podman.ROOTFUL_SOCKET.with_name(DOCKERS)}")
    with pytest.raises(HostError, match="no Docker engine answers"):
        Engine.connect()
    serve(DOCKERS, "Engine", "27.0")
    with pytest.raises(HostError, match="podman was given, but DOCKER_HOST names Docker 27"):
        choose_backend("podman", [], tmp_path, tmp_path, tmp_path / "log")


@pytest.mark.parametrize("version", ["4.9.3", "5.3.2", "5.4.0-dev"])
def test_gpus_are_asked_for_in_the_form_that_every_release_heeds(serve, describe_gpus, version):
    server = serve(USERS, version=version)
    describe_gpus("GPU-a", "GPU-b", "GPU-c")
    Engine.connect().start(replace(SPEC, gpu_ids=["GPU-c", "GPU-a"]))
    [(path, body)] = server.created
    assert "libpod" in path
    assert body["devices"] == [{"path": "nvidia.com/gpu=GPU-c"}, {"path": "nvidia.com/gpu=GPU-a"}]
    assert body["selinux_opts"] == ["disable"]


@pytest.mark.parametrize(("controllers", "limit"), [(["memory"], 2**30), (["pids"], None)])
def test_a_user_asks_only_for_a_limit_that_is_theirs_to_set(serve, controllers, limit):
    server = serve(USERS, rootless=True, controllers=controllers)
    Engine.connect().start(replace(SPEC, memory_bytes=2**30))
    [(_, body)] = server.created
    assert body["resource_limits"].get("memory", {}).get("limit") == limit
    assert (str(2**20) in body["command"]) == (limit is None)  # the guard's own limit, in KiB


def test_errors_name_podman(serve):
    server = serve(USERS)
    engine = Engine.connect()
    server.refusals.append("no such image")
    with pytest.raises(HostError, match="Podman refused: no such image"):
        engine.start(SPEC)
    Path(server.server_address).unlink()
    with pytest.raises(EngineLostError, match="The Podman engine stopped answering"):
        engine.poll("container")


def test_a_container_that_ends_during_a_poll_is_polled_again(serve):
    server = serve(USERS)
    engine = Engine.connect()
    server.refusals += ["database is locked", "open /proc/7/cgroup: no such process"]
    assert engine.poll("container") is None
    with pytest.raises(HostError, match="database is locked"):
        engine.poll("container")


def test_a_container_that_is_being_stopped_has_not_passed():
    state = {"Running": False, "ExitCode": 0, "OOMKilled": False}
    assert podman_guard.exit_of(state | {"Status": "stopping"}) is None
    assert podman_guard.exit_of(state | {"Status": "exited"}) == (0, False)
