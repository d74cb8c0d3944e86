"""The GPUs that the Container Device Interface offers, as `nvidia-ctk cdi generate` wrote them."""

import os
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from gpu_matrix.environments.backends import gpus

KIND = "nvidia.com/gpu"
STANDARD_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
_WSL_DEVICE = "/dev/dxg"
_FIRST_PODMAN = (4, 1)
_FIRST_PODMAN_WITH_GROUPS = (5, 1)
_DAMAGED = (OSError, ValueError, YAMLError, LookupError, TypeError, AttributeError)


class Fault(NamedTuple):
    found: str
    remedy: str


@dataclass(frozen=True)
class Device:
    name: str  # such as nvidia.com/gpu=0
    file: Path | None = None
    nodes: tuple[str, ...] = ()  # in the container
    mounted: tuple[str, ...] = ()  # on the host
    adds_groups: bool = False


@dataclass(frozen=True)
class Catalogue:
    devices: dict[str, Device]  # by the name after "="
    unreadable: list[Path]
    clashes: list[tuple[Path, Path]]

    @classmethod
    def read(cls) -> "Catalogue":
        """A later folder overrides an earlier one. Two files of one folder must not overlap."""
        found = cls({}, [], [])
        for file in (file for folder in _folders() for file in _files(folder, ".json", ".yaml")):
            try:
                devices = dict(_devices_in(file))
            except _DAMAGED:
                found.unreadable.append(file)
                continue
            rivals = {found.devices[name].file for name in devices.keys() & found.devices.keys()}
            found.clashes.extend((f, file) for f in rivals if f and f.parent == file.parent)
            found.devices.update(devices)
        return found

    def device(self, uuid: str) -> Device:
        """A GPU that no file lists is named by its UUID, for Podman to find or to refuse."""
        names = [uuid]
        # If the files list other GPUs by UUID, they are older than this GPU, and its index may
        # stand for another one.
        if not any(name.startswith("GPU-") for name in self.devices):
            for index, gpu in enumerate(gpus.installed_gpus()):
                if gpu.uuid == uuid:
                    names += [str(index), f"gpu{index}"]
        # WSL2 has one device for all its GPUs.
        names += [name for name, device in self.devices.items() if _WSL_DEVICE in device.nodes]
        listed = (self.devices[name] for name in names if name in self.devices)
        return next(listed, Device(f"{KIND}={uuid}"))

    def fault(self, uuids: Sequence[str], podman: tuple[int, ...] | None) -> Fault | None:
        """Why this release of Podman cannot use these GPUs, or None if it can."""
        if podman and podman < _FIRST_PODMAN:
            return Fault("this Podman is too old for CDI", "Use Podman 4.1 or newer.")
        devices = [self.device(uuid) for uuid in uuids]
        missing = [device.name for device in devices if not device.file]
        if (missing or not self.devices) and self.unreadable:
            file = self.unreadable[0]
            return Fault(f"{file} cannot be read", f"Make it readable, or run `{_generate(file)}`.")
        if not self.devices:
            found = f"no file in {' or '.join(map(str, _folders()))} describes an NVIDIA GPU"
            return Fault(found, f"Run `{_generate(_folders()[0] / 'nvidia.yaml')}`.")
        if self.clashes:
            first, second = self.clashes[0]
            return Fault(f"{first} and {second} describe the same GPU", "Remove one of them.")
        if missing:
            described = list(self.devices.values())[-1].file
            found = f"{described} lacks {', '.join(missing)}"
            return Fault(found, f"Run `{_generate(described)}`.")
        for device in devices:
            if gone := [path for path in device.mounted if not os.access(path, os.F_OK)]:
                found = f"{device.file} is out of date, since {gone[0]} is gone"
                return Fault(found, f"Run `{_generate(device.file)}` after each driver update.")
            if device.adds_groups and podman and podman < _FIRST_PODMAN_WITH_GROUPS:
                command = (
                    f"{_generate(device.file)} --feature-flag=no-additional-gids-for-device-nodes"
                )
                found = f"{device.file} has additionalGids, which Podman reads only from 5.1 on"
                return Fault(found, f"Update Podman, or run `{command}`.")
        return None


def _generate(file: Path | None) -> str:
    return f"sudo nvidia-ctk cdi generate --output={file}"


def _devices_in(file: Path) -> Iterator[tuple[str, Device]]:
    spec = YAML(typ="safe").load(file)  # JSON is YAML too
    for entry in spec["devices"] if spec["kind"] == KIND else ():
        edits: list[dict[str, Any]] = [each.get("containerEdits") or {} for each in (entry, spec)]
        nodes = tuple(node["path"] for each in edits for node in each.get("deviceNodes") or ())
        sources = (mount["hostPath"] for each in edits for mount in each.get("mounts") or ())
        mounted = tuple(path for path in sources if Path(path).is_absolute())
        adds_groups = any("additionalGids" in each for each in edits)
        name = str(entry["name"])
        yield name, Device(f"{KIND}={name}", file, nodes, mounted, adds_groups)


def _folders() -> list[Path]:
    """Podman's API does not tell its `cdi_spec_dirs`, so they are read from its settings."""
    folders = list(STANDARD_FOLDERS)
    for file in _settings_files():
        with suppress(*_DAMAGED):
            listed = tomllib.loads(file.read_text())["engine"]["cdi_spec_dirs"]
            named = [Path(each) for each in listed if isinstance(each, str)]
            folders = folders + named if {"append": True} in listed else named
    return folders or list(STANDARD_FOLDERS)


def _settings_files() -> Iterator[Path]:
    if only := os.environ.get("CONTAINERS_CONF"):
        yield Path(only)
        return
    own = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    for folder in ("/usr/share", "/etc", own):
        yield Path(folder, "containers/containers.conf")
        yield from _files(Path(folder, "containers/containers.conf.d"), ".conf")


def _files(folder: Path, *suffixes: str) -> list[Path]:
    with suppress(OSError):
        return sorted(file for file in folder.iterdir() if file.suffix in suffixes)
    return []
