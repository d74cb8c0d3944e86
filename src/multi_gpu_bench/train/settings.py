"""Parses the command's flags, in absl's spellings, into settings."""

# ruff: noqa: RUF009 (The calls in Settings return fields, not shared defaults.)

import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pytimeparse2
from absl import flags

USAGE = "Usage: multi-gpu-train [flags]\n\nTrains a model and reports images per second.\n"
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?P<host>\w[\w.-]*|\[[0-9a-fA-F:]+\]):(?P<port>\d{1,5})", re.ASCII
)
_HELP_FLAGS = ("help", "helpshort", "helpfull", "h")


class UsageError(Exception):
    """The flags are wrong."""


class Address(NamedTuple):
    user: str | None  # With a user, ssh is used even for this machine.
    host: str
    port: int

    @property
    def endpoint(self) -> str:
        return f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.user}@{self.endpoint}" if self.user else self.endpoint


def _parse_timeout(text: str) -> float:
    text = text or os.environ.get("MULTI_GPU_TIMEOUT") or "120s"
    seconds = pytimeparse2.parse(text)
    if not (isinstance(seconds, int | float) and 0 < seconds < 1e6):
        raise UsageError(
            f"The time-out must be seconds, above 0 and below a million, not {text!r}."
        )
    return float(seconds)


def _parse_workers(text: str) -> tuple[Address, ...]:
    workers: list[Address] = []
    for entry in filter(None, map(str.strip, text.split(","))):
        match = _ADDRESS.fullmatch(entry)
        if not match or not 0 < int(match["port"]) < 65536:
            raise UsageError(f"--workers: {entry!r} is not host:port or user@host:port.")
        address = Address(match["user"], match["host"], int(match["port"]))
        if any(address.endpoint == other.endpoint for other in workers):
            raise UsageError(f"--workers lists {address.endpoint} twice.")
        workers.append(address)
    return tuple(workers)


def _parse_path(text: str) -> Path | None:
    return Path(text).expanduser().absolute() if text else None


def _flag(
    define: Callable[..., Any], default: Any, text: str, convert: Any = None, **options: Any
) -> Any:
    """A field of Settings. `define` adds its flag, and `convert` turns that into its value."""
    define = functools.partial(define, default=default, help=text, **options)
    return dataclasses.field(metadata={"define": define, "convert": convert})


def _choice(default: str | None, choices: list[str], text: str) -> Any:
    return _flag(flags.DEFINE_enum, default, text, enum_values=choices, case_sensitive=False)


_number = functools.partial(_flag, flags.DEFINE_integer, lower_bound=0, upper_bound=10**9)
_positive = functools.partial(_number, lower_bound=1)
_switch = functools.partial(_flag, flags.DEFINE_boolean)
_string = functools.partial(_flag, flags.DEFINE_string, None)
_path = functools.partial(_string, convert=_parse_path)


@dataclass(frozen=True)
class Settings:
    model: str = _choice("resnet56", ["resnet56", "mnist_cnn", "gru"], "The model to train.")
    batch_size: int = _positive(128, "Images in a step, over all devices and workers.")
    buffer_size: int = _positive(50000, "Size of the shuffle buffer, and of a synthetic epoch.")
    display_every: int = _positive(20, "Steps between lines of output and TensorBoard points.")
    epochs: int | None = _positive(1, "Passes over the data.")  # None: as many as `steps` takes
    steps: int | None = _positive(
        None, "Stop after this many steps in all. Alone, it overrides --epochs."
    )
    num_gpus: int = _number(1, "GPUs on each worker. 0 trains on the CPU.")
    first_gpu: int = _number(0, "Index of the first GPU to use.")
    train_mode: str = _choice("fit", ["fit", "loop"], "Keras's fit, or a plain loop of steps.")
    distribution_strategy: str = _choice(
        "OneDevice",
        ["OneDevice", "Mirrored", "MultiWorker"],
        "Becomes Mirrored when --num_gpus is above 1, and MultiWorker with several workers.",
    )
    workers: tuple[Address, ...] = _string(
        "The workers, as [user@]host:port,... The first is the chief.", _parse_workers
    )
    w_type: str = _choice("worker", ["worker", "chief"], "This process's task type.")
    w_index: int = _number(0, "This process's place in --workers. 0 is the chief.")
    setup_cluster: bool = _switch(True, "Let the chief start the other workers.")
    verbose: int = _number(0, "1 shows the settings and TensorFlow's own messages.")
    data_dir: Path | None = _path("Where CIFAR-10 or MNIST is.")
    synthetic: bool = _switch(False, "Train on random images, to measure throughput only.")
    shards: int | None = _positive(
        None, "Fixed shards: the same bits on any device or worker count."
    )
    seed: int = _number(0, "Seed of the weights, the data order and dropout.")
    threads: int | None = _positive(None, "CPU threads of each worker. Default: one a core.")
    variables_on: str | None = _choice(
        None, ["cpu", "all"], "Keep the weights on the host, or spread them."
    )
    checkpoint_dir: Path | None = _path("Write checkpoints here, and resume from them.")
    checkpoint_every: int = _positive(100, "Steps between checkpoints. Epochs end with one too.")
    log_dir: Path | None = _path("Write TensorBoard summaries here.")
    json: Path | None = _path("Write the settings and results to this file.")
    timeout: float = _string(
        "Seconds in which a lost worker ends the run. Default: 120.", _parse_timeout
    )
    ssh_config: Path | None = _path("A configuration file for ssh, in place of ~/.ssh/config.")
    remote_python: str = _string("Python on the remote workers. Default: this one's path.")

    def as_json(self) -> dict[str, Any]:
        values = vars(self) | {"workers": [str(address) for address in self.workers]}
        return {name: str(v) if isinstance(v, Path) else v for name, v in values.items()}

    def as_flags(self) -> list[str]:
        """Flags that give these settings in any working directory."""
        values = self.as_json() | {"workers": ",".join(map(str, self.workers)) or None}
        return [f"--{name}={value}" for name, value in values.items() if value is not None]

    def tf_config(self) -> str:
        cluster = {"worker": [address.endpoint for address in self.workers]}
        return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": self.w_index}})


def parse(arguments: Sequence[str]) -> Settings:
    """Raises a UsageError for bad flags. With --help, it prints the help and exits."""
    # absl's global flags cannot be used, because its logging already defines --log_dir.
    values = flags.FlagValues()
    for field in dataclasses.fields(Settings):
        field.metadata["define"](field.name, flag_values=values)
    for name in _HELP_FLAGS:
        flags.DEFINE_boolean(name, False, "Show this help.", flag_values=values)
    values.set_gnu_getopt()
    try:
        extra = values(["multi-gpu-train", *_spell_out_verbose(arguments)])[1:]
    except flags.Error as error:
        raise UsageError(str(error)) from None
    if any(values[name].value for name in _HELP_FLAGS):
        print(USAGE + values.get_help(include_special_flags=values.helpfull))
        sys.exit(0)
    if extra:
        raise UsageError(f"Unexpected argument {extra[0]!r}. A switch takes --name or --noname.")

    found: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        value, convert = values[field.name].value, field.metadata["convert"]
        found[field.name] = convert(value or "") if convert else value
    if values.steps and not values["epochs"].present:
        found["epochs"] = None
    found["distribution_strategy"] = _choose_strategy(values)
    found["remote_python"] = values.remote_python or sys.executable
    settings = Settings(**found)
    _check(settings)
    return settings


def _spell_out_verbose(arguments: Sequence[str]) -> list[str]:
    """--verbose is a level, but people also write it as a switch."""
    spelled = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name = argument.lstrip("-").lower() if argument.startswith("-") else ""
        if name == "verbose=true" or (name == "verbose" and not following.isdecimal()):
            argument = "--verbose=1"
        elif name in ("noverbose", "verbose=false"):
            argument = "--verbose=0"
        spelled.append(argument)
    return spelled


def _choose_strategy(values: flags.FlagValues) -> str:
    asked = values.distribution_strategy if values["distribution_strategy"].present else None
    has_cluster = values.workers or os.environ.get("TF_CONFIG") or _may_be_a_slurm_worker(asked)
    if asked == "MultiWorker" and not has_cluster:
        raise UsageError(
            "MultiWorker needs --workers=host:port,host:port, TF_CONFIG, or several tasks of srun "
            "without MULTI_GPU_SLURM=0."
        )
    if values.workers and asked not in (None, "MultiWorker"):
        raise UsageError(f"--workers needs --distribution_strategy=MultiWorker, not {asked}.")
    if has_cluster and asked in (None, "MultiWorker"):
        return "MultiWorker"
    return strategy_of_one_worker(values.num_gpus, asked)


def strategy_of_one_worker(num_gpus: int, asked: str | None = None) -> str:
    return "Mirrored" if num_gpus > 1 else asked or "OneDevice"


def _may_be_a_slurm_worker(asked: str | None) -> bool:
    """This is a guess, as multi_gpu cannot be imported before its variables are set."""
    several_tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "") not in ("", "1")
    switch = os.environ.get("MULTI_GPU_SLURM", "").strip()
    return several_tasks and (switch == "1" or (asked == "MultiWorker" and not switch))


def _check(settings: Settings) -> None:
    if settings.w_index >= max(len(settings.workers), 1):
        raise UsageError(
            f"--w_index is {settings.w_index}, but --workers lists {len(settings.workers)}; "
            "the first has index 0."
        )
    if settings.w_type == "chief" and settings.w_index != 0:
        raise UsageError("--w_type=chief needs --w_index=0.")
    if settings.synthetic and settings.data_dir:
        raise UsageError("Give --synthetic or --data_dir, not both.")
    if settings.json and settings.json.is_dir():
        raise UsageError(f"--json needs a file name, and {settings.json} is a folder.")
