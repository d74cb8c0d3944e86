"""The only module that imports the docker SDK. It turns the SDK's errors into ours."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, Mount, Ulimit
from requests import RequestException
from urllib3.exceptions import HTTPError

from gpu_matrix.environments.backends import podman_guard
from gpu_matrix.environments.backends.base import Exit
from gpu_matrix.environments.backends.container_spec import SHARED_LABEL, ContainerSpec
from gpu_matrix.environments.backends.podman import (
    Podman,
    PodmanRefusalError,
    is_podman,
    standard_sockets,
)
from gpu_matrix.environments.installers import NO_SPACE, build_error
from gpu_matrix.errors import DiskFullError, EngineLostError, HostError

_REPLY_SECONDS = 120
# The SDK lets the errors of the libraries below it through.
_NO_ANSWER = (DockerException, RequestException, HTTPError, ConnectionError)
_FAILED_STEP = re.compile("returned a non-zero code|while running runtime: exit status")


def _cause(error: BaseException) -> str:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


def _failure(event: Mapping[str, Any]) -> str | None:
    """The error in an event of a pull or a build. Docker has deprecated the field `error`."""
    return (event.get("errorDetail") or {}).get("message") or event.get("error") or None


def _address(api: Any) -> str:
    path = getattr(api.get_adapter(api.base_url), "socket_path", None)
    return f"unix://{path}" if path else os.environ.get("DOCKER_HOST", api.base_url)


class Engine:
    """Docker, or Podman behind Docker's API."""

    def __init__(self, client: Any) -> None:
        self._api = client.api
        info = client.info()
        self.podman = Podman(self._api, info) if is_podman(client.version()) else None
        self.name = "Podman" if self.podman else "Docker"
        self.address = _address(self._api)
        self.version: str = info.get("ServerVersion", "")
        self.runtimes: list[str] = sorted(info.get("Runtimes") or ())
        self.root_dir: str = info.get("DockerRootDir", "")
        options = " ".join(info.get("SecurityOptions") or ())
        self.rootless = self.podman.rootless if self.podman else "rootless" in options
        # With Docker's userns-remap, no user in a container is the user who started the run.
        self.remaps_users = not self.podman and not self.rootless and "userns" in options
        self._may_pin_memory = True

    @classmethod
    def connect_to_podman(cls) -> "Engine":
        return cls.connect(only_podman=True)

    @classmethod
    def connect(cls, only_podman: bool = False) -> "Engine":
        """The engine that DOCKER_HOST names, or else Docker's current context, or else Podman."""
        named = os.environ.get("DOCKER_HOST")
        causes: list[str] = []
        try:
            engine = cls(docker.from_env(timeout=_REPLY_SECONDS))
            if engine.podman or not only_podman:
                return engine
            if named:
                raise HostError(f"DOCKER_HOST names Docker {engine.version}, and not Podman")
        except _NO_ANSWER as error:
            if named or not only_podman:
                causes.append(_cause(error))
        for socket in [] if named else filter(os.path.exists, standard_sockets()):
            try:
                return cls(docker.DockerClient(f"unix://{socket}", timeout=_REPLY_SECONDS))
            except _NO_ANSWER as error:
                causes.append(f"Podman's socket {socket}: {_cause(error)}")
        wanted = "Podman service" if only_podman else "Docker engine"
        raise HostError(f"no {wanted} answers ({'; '.join(causes) or 'it has no socket'})")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (APIError, PodmanRefusalError) as error:
            reason = str(getattr(error, "explanation", None) or error)
            if NO_SPACE in reason.lower():
                raise DiskFullError(f"{self.name}'s disk is full: {reason}") from error
            raise HostError(f"{self.name} refused: {reason}") from error
        except _NO_ANSWER as error:
            message = f"The {self.name} engine stopped answering ({_cause(error)})."
            raise EngineLostError(message) from error

    def image_id(self, tag: str) -> str | None:
        with self._translated(), suppress(NotFound):
            return str(self._api.inspect_image(tag)["Id"])
        return None

    def has_image(self, tag: str) -> bool:
        return self.image_id(tag) is not None

    def images(self, repository: str) -> list[tuple[str, int]]:
        """Each tag with its image's size, the newest first, so that a layer precedes its base."""
        with self._translated():
            found = sorted(self._api.images(), key=lambda image: -image["Created"])
        tags = ((tag, image["Size"]) for image in found for tag in image["RepoTags"] or ())
        return [each for each in tags if each[0].rpartition("/")[2].startswith(f"{repository}:")]

    def remove_image(self, tag: str) -> None:
        with self._translated(), suppress(NotFound):
            self._api.remove_image(tag)

    def pull(self, tag: str) -> None:
        with self._translated():
            for event in self._api.pull(tag, stream=True, decode=True):
                if failure := _failure(event):
                    raise HostError(f"{self.name} refused: {failure}")

    def build(self, context: Path, tag: str, arguments: Mapping[str, str], log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        with self._translated(), log.open("a", encoding="utf-8", buffering=1) as output:
            events = self._api.build(
                path=str(context),
                tag=tag,
                buildargs=dict(arguments),
                network_mode="none",
                rm=True,
                forcerm=True,
                decode=True,
                use_config_proxy=False,
                timeout=3600,
            )
            for event in events:
                output.write(event.get("stream", ""))
                if failure := _failure(event):
                    # For a failed step, the engine repeats the whole RUN line, which would push
                    # pip's message out of the part of the log that is shown.
                    if not _FAILED_STEP.search(failure):
                        output.write(failure + "\n")
                    raise build_error(log)

    def create_network(self, name: str, labels: Mapping[str, str]) -> None:
        """Create a network whose containers reach each other and nothing else."""
        with self._translated():
            self._api.create_network(name, driver="bridge", internal=True, labels=dict(labels))

    def start(self, spec: ContainerSpec) -> str:
        if spec.gpu_ids:
            # Under WSL2 a container gets every GPU, whichever it asks for, so CUDA must choose.
            chosen = {"CUDA_VISIBLE_DEVICES": ",".join(spec.gpu_ids)}
            spec = replace(spec, variables={**chosen, **spec.variables})
        # NCCL moves data between GPUs through pinned shared memory.
        pins_memory = bool(spec.gpu_ids) and self._may_pin_memory
        start = self.podman.start if self.podman else self._start_on_docker
        try:
            with self._translated():
                return start(spec, pins_memory)
        except HostError as error:
            if not (pins_memory and "rlimit" in str(error).lower()):
                raise
        # An engine that is rootless, or inside a container, may not lift the memlock limit.
        self._may_pin_memory = False
        return self.start(spec)

    def _start_on_docker(self, spec: ContainerSpec, pins_memory: bool) -> str:
        if self.rootless:
            # Rootless Docker maps root to the user who runs it, and every other id to one whose
            # files that user can neither change nor remove.
            spec = replace(spec, user="0:0")
        container = self._api.create_container(
            spec.image,
            list(spec.command),
            environment=dict(spec.variables),
            user=spec.user,
            working_dir=spec.work_dir,
            hostname=spec.hostname,  # The other containers of its network find it by this name.
            labels=dict(spec.labels),
            host_config=self._api.create_host_config(**_host_options(spec, pins_memory)),
            use_config_proxy=False,
        )["Id"]
        self._api.start(container)
        return str(container)

    def poll(self, container: str) -> Exit | None:
        with self._translated():
            try:
                state = self._api.inspect_container(container)["State"]
            except NotFound:  # Someone else has removed the container.
                return Exit(137)
            except APIError as error:
                # Podman fails if the process ends while it is inspected. The next poll works.
                if self.podman and "no such process" in str(error.explanation):
                    return None
                raise
        if self.podman:
            return podman_guard.exit_of(state)
        return None if state["Running"] else Exit(state["ExitCode"], state["OOMKilled"])

    def containers(self, label: str) -> list[str]:
        with self._translated():
            found = self._api.containers(all=True, filters={"label": label})
        found.sort(key=lambda each: SHARED_LABEL in each["Labels"])
        return [each["Id"] for each in found]

    def remove_all(self, label: str) -> None:
        """Kill and remove the containers that have this label, and then the networks."""
        with self._translated():
            for container in self.containers(label):
                try:
                    self._api.remove_container(container, force=True, v=True)
                except APIError as error:
                    if error.status_code not in (404, 409):  # It is gone or being removed.
                        raise
            for network in self._api.networks(filters={"label": label}):
                with suppress(NotFound):
                    self._api.remove_network(network["Id"])


def _host_options(spec: ContainerSpec, pins_memory: bool) -> dict[str, Any]:
    mounts = [
        Mount(inside, str(source), type="bind", read_only=read_only)
        for read_only, group in ((True, spec.readable), (False, spec.writable))
        for inside, source in group.items()
    ]
    # A tmpfs takes the mode of the folder that it covers, such as /root, so the user must own it.
    user = spec.user.partition(":")[0]
    options: dict[str, Any] = {
        "network_mode": spec.network or "none",
        "read_only": True,
        "cap_drop": ["ALL"],
        "cap_add": list(spec.capabilities) or None,
        # SELinux would deny access to the GPUs and to every mounted file. The alternative, `z` on
        # each mount, would change the labels of the user's files for good.
        "security_opt": ["no-new-privileges", "label=disable"],
        "tmpfs": dict.fromkeys(spec.temporary, f"rw,exec,uid={user}")
        | {"/tmp": "rw,exec,mode=1777"},
        "mounts": mounts,
        "mem_limit": spec.memory_bytes,
        "memswap_limit": spec.memory_bytes,
    }
    if spec.gpu_ids:
        request = DeviceRequest(device_ids=list(spec.gpu_ids), capabilities=[["gpu"]])
        options |= {"device_requests": [request], "shm_size": "1g"}
    if pins_memory:
        options["ulimits"] = [Ulimit(name="memlock", soft=-1, hard=-1)]
    return options
