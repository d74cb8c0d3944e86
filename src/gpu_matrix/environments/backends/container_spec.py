"""What a container is to be, whichever engine runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# Marks a container that others depend on, and that Podman removes only after them.
SHARED_LABEL = "gpu-matrix.shared"
HOST_NETWORK = "host"


@dataclass(frozen=True)
class ContainerSpec:
    image: str
    command: Sequence[str]
    user: str
    labels: Mapping[str, str]
    readable: Mapping[str, Path]  # by the path inside
    writable: Mapping[str, Path] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    work_dir: str = "/"
    gpu_ids: Sequence[str] = ()
    memory_bytes: int | None = None
    # HOST_NETWORK, a network's name or, on Podman, the container whose network it joins.
    network: str | None = None
    hostname: str | None = None
    temporary: Sequence[str] = ()  # empty folders that can be written to, as /tmp is
    capabilities: Sequence[str] = ()
