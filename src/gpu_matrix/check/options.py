"""What the user has chosen for `check` or `bisect`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_matrix.environments.options import HostOptions
from gpu_matrix.protocol import Limits
from gpu_matrix.replay.accepting import Acceptance

DEFAULT_TIMEOUT_SECONDS = 1800
MOST_DEVICES = 64


@dataclass(frozen=True)
class SideOptions:
    requirements: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    devices: int | None = None  # 0 is the CPU. Without a number, the program chooses.


@dataclass(frozen=True, kw_only=True)
class CheckOptions(HostOptions):
    program: str  # a path, "-m MODULE" or a command
    old: SideOptions
    new: SideOptions
    old_ref: str | None = None
    arguments: tuple[str, ...] = ()
    bisect: bool = False
    network: bool = False
    python: str | None = None
    budget_seconds: float = Limits.seconds
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS  # for one run of the program
    max_slowdown: float | None = None
    accept: tuple[Acceptance, ...] = ()
