"""Finds Podman, and starts containers on it. All else goes through Docker's API unchanged.

Containers are created through Podman's own API, on the same socket. The Docker-compatible one
splits paths at commas and colons, and before Podman 5.4 it silently ignores a request for GPUs.
"""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpu_matrix.environments.backends import cdi, podman_guard
from gpu_matrix.environments.backends.container_spec import HOST_NETWORK, ContainerSpec

ROOTFUL_SOCKET = Path("/run/podman/podman.sock")
# To keep the user's id, Podman may first copy the whole image.
_CREATE_SECONDS = 1800
_GPU_SHARED_MEMORY_BYTES = 2**30
_RLIMIT_INFINITY = 2**64 - 1


class PodmanRefusalError(Exception):
    """Podman answered with an error."""


def standard_sockets() -> list[Path]:
    """The user's own service comes before the system's."""
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    return [Path(runtime, "podman/podman.sock"), ROOTFUL_SOCKET]


def is_podman(version: Mapping[str, Any]) -> bool:
    return any("Podman" in part["Name"] for part in version.get("Components") or ())


class Podman:
    def __init__(self, api: Any, info: Mapping[str, Any]) -> None:
        self._api, self._url = api, f"{api.base_url}/v4.0.0/libpod"
        self.release = tuple(map(int, re.findall(r"\d+", info["ServerVersion"])[:2]))
        options = info.get("SecurityOptions") or ()
        self.rootless = bool(info.get("Rootless")) or "name=rootless" in options
        self.limits_memory = self._limits_memory(info)

    def _limits_memory(self, info: Mapping[str, Any]) -> bool:
        if not self.rootless:
            return bool(info.get("MemoryLimit", True))
        # The Docker-compatible API reports what the kernel supports, not what this user may use.
        reply = self._api.get(f"{self._url}/info", timeout=self._api.timeout)
        return reply.ok and "memory" in (reply.json()["host"].get("cgroupControllers") or ())

    def start(self, spec: ContainerSpec, pins_memory: bool) -> str:
        catalogue = cdi.Catalogue.read() if spec.gpu_ids else cdi.Catalogue({}, [], [])
        devices = [catalogue.device(uuid) for uuid in spec.gpu_ids]
        try:
            container = self._post("create", self._request(spec, devices, pins_memory)).json()["Id"]
            self._post(f"{container}/start")
        except PodmanRefusalError as error:
            if devices and (fault := catalogue.fault(spec.gpu_ids, self.release)):
                raise PodmanRefusalError(f"{error}; {fault.found}. {fault.remedy}") from error
            raise
        return str(container)

    def _post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        reply = self._api.post(f"{self._url}/containers/{path}", json=body, timeout=_CREATE_SECONDS)
        if not reply.ok:
            in_json = "json" in reply.headers.get("Content-Type", "")
            raise PodmanRefusalError(reply.json()["message"] if in_json else reply.text.strip())
        return reply

    def _request(
        self, spec: ContainerSpec, devices: Sequence[cdi.Device], pins_memory: bool
    ) -> dict[str, Any]:
        """This asks for the container that we ask of Docker.

        So it turns off four of Podman's defaults: a limit of 2,048 threads, a copy of the image's
        files in each tmpfs, ten seconds of grace at removal, and SELinux's labels.
        """
        nodes = sorted({node for device in devices for node in device.nodes})
        command = podman_guard.guarded(spec.command, nodes, spec.memory_bytes, self.limits_memory)
        network, users = {"nsmode": spec.network or "none"}, {"nsmode": "keep-id"}
        if spec.network not in (None, HOST_NETWORK):
            # /sys can be mounted only in the user namespace that owns the network.
            network = users = {"nsmode": "container", "value": str(spec.network)}
        request: dict[str, Any] = {
            "image": spec.image,
            "command": command,
            "env": dict(spec.variables),
            "env_host": False,
            "httpproxy": False,
            "user": spec.user,
            "work_dir": spec.work_dir,
            "hostname": spec.hostname,
            "labels": dict(spec.labels),
            "stop_signal": int(signal.SIGKILL),
            "netns": network,
            "read_only_filesystem": True,
            "read_write_tmpfs": True,  # Without this, newer releases make /dev/shm read-only too.
            "cap_drop": ["ALL"],
            "cap_add": list(spec.capabilities),
            "no_new_privileges": True,
            "selinux_opts": ["disable"],
            "userns": users if self.rootless else {"nsmode": "host"},
            "resource_limits": {"pids": {"limit": -1}},
            "devices": [{"path": name} for name in dict.fromkeys(each.name for each in devices)],
            "mounts": _mounts(spec),
        }
        if spec.memory_bytes and self.limits_memory:
            limit = {"limit": spec.memory_bytes, "swap": spec.memory_bytes}
            request["resource_limits"]["memory"] = limit
        if devices:
            request["shm_size"] = _GPU_SHARED_MEMORY_BYTES
        if pins_memory:
            memlock = {"type": "memlock", "soft": _RLIMIT_INFINITY, "hard": _RLIMIT_INFINITY}
            request["r_limits"] = [memlock]
        return request


def _mounts(spec: ContainerSpec) -> list[dict[str, Any]]:
    # Podman refuses "uid=", and "U" gives the folder to the container's user.
    owners = dict.fromkeys(spec.temporary, "U") | {"/tmp": "mode=1777"}
    in_memory = {"type": "tmpfs", "source": "tmpfs"}
    temporary = [
        {**in_memory, "destination": inside, "options": ["rw", "exec", "notmpcopyup", owner]}
        for inside, owner in owners.items()
    ]
    bound = [
        {"type": "bind", "source": str(source), "destination": inside, "options": ["rbind", mode]}
        for mode, group in (("ro", spec.readable), ("rw", spec.writable))
        for inside, source in group.items()
    ]
    return [*temporary, *bound]
