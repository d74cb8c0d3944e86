"""Starts every worker, shows their output, and leaves none behind.

The launcher does no training itself, so it can end a frozen chief as well as any other worker.
"""

import contextlib
import dataclasses
import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO

from multi_gpu_bench.train import supervisor
from multi_gpu_bench.train.settings import Address, Settings

# These change what a worker computes or shows, and ssh does not carry them.
_FORWARDED_VARIABLES = (
    "MULTI_GPU_SIMULATE",
    "PYTHONPATH",
    "TF_CPP_MIN_LOG_LEVEL",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_USE_LEGACY_KERAS",
)
_SSH_FAILED = 255


class WorkerProcess(subprocess.Popen[bytes]):
    def __init__(self, settings: Settings, index: int) -> None:
        address = settings.workers[index]
        self.name = f"worker {index} ({address.endpoint})"
        self.is_remote = index > 0 and (address.user is not None or not is_local(address))
        flags = worker_settings(settings, index).as_flags()
        local = [sys.executable, "-m", supervisor.WORKER_MODULE, *flags]
        super().__init__(
            ssh_command(settings, address, flags) if self.is_remote else local,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if index else None,
            stderr=subprocess.PIPE if index else None,
            env={**os.environ, supervisor.SUPERVISED: "1"},
        )
        streams = [(self.stdout, sys.stdout), (self.stderr, sys.stderr)] if index else []
        self.relays = [
            threading.Thread(target=_relay, args=(source, sink, index), daemon=True)
            for source, sink in streams
        ]
        for relay in self.relays:
            relay.start()
        threading.Thread(target=self.wait, daemon=True).start()  # This sets `returncode`.

    def describe_end(self) -> str:
        code = self.returncode
        if self.is_remote and code == _SSH_FAILED:
            return (
                f"ssh to {self.name} failed or lost its connection. It needs a key that works "
                "without a password, and the host's key in known_hosts."
            )
        if code < 0 or 128 < code < 128 + signal.NSIG:
            number = -code if code < 0 else code - 128
            return f"{self.name} was killed by signal {number} ({signal.strsignal(number)})."
        return f"{self.name} failed with exit code {code}."


def launch(settings: Settings) -> str:
    """Runs the whole job, and returns what went wrong, if anything did."""
    if not is_local(settings.workers[0]):
        _say(f"This machine is not {settings.workers[0].host}; the peers must reach it there.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup a hang-up stays ignored.
            signal.signal(number, _exit_on_signal)
    workers: list[WorkerProcess] = []
    try:
        for index in range(len(settings.workers)):
            workers.append(WorkerProcess(settings, index))
        return _wait(workers, settings.timeout)
    except OSError as error:
        return f"Could not start worker {len(workers)}: {error}"
    finally:
        _stop(workers)


def _wait(workers: list[WorkerProcess], timeout: float) -> str:
    """Returns what went wrong first, if anything did."""

    def running() -> list[str]:
        return [worker.name for worker in workers if worker.returncode is None]

    def failures() -> str:
        return " ".join(worker.describe_end() for worker in workers if worker.returncode)

    _wait_until(lambda: failures() or workers[0].returncode is not None)
    _wait_until(lambda: failures() or not running(), 0.75 * timeout)
    if problem := failures():
        _wait_until(lambda: not running(), min(0.1 * timeout, 5))  # The others may report why.
    if names := " and ".join(running()):
        return f"{problem or 'The chief has finished.'} Ended {names}, still running."
    return problem or failures()


def _stop(workers: list[WorkerProcess]) -> None:
    for worker in workers:
        if worker.stdin:
            worker.stdin.close()
    # ssh needs a moment to pass the closed input on; it exits when the remote worker has.
    remote = [worker for worker in workers if worker.is_remote]
    _wait_until(lambda: all(worker.returncode is not None for worker in remote), 2)
    for worker in workers:
        worker.kill()
        worker.wait()
        for relay in worker.relays:
            relay.join(1)


def _wait_until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def worker_settings(settings: Settings, index: int) -> Settings:
    """The chief's settings, for another worker. Workers on one host take successive GPUs."""
    hosts = ["" if is_local(address) else address.host for address in settings.workers]
    return dataclasses.replace(
        settings,
        w_index=index,
        w_type="worker" if index else settings.w_type,
        setup_cluster=False,
        first_gpu=settings.first_gpu + hosts[:index].count(hosts[index]) * settings.num_gpus,
    )


def is_local(address: Address) -> bool:
    """Whether the address is this machine's, which is so if a socket can be bound to it."""
    try:
        family, kind, _, _, endpoint = socket.getaddrinfo(address.host.strip("[]"), 0)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(endpoint)
    except (OSError, UnicodeError):
        return False
    return True


def ssh_command(settings: Settings, address: Address, flags: list[str]) -> list[str]:
    seconds = max(int(settings.timeout / 4), 1)
    options = {
        "BatchMode": "yes",
        "PasswordAuthentication": "no",
        "StrictHostKeyChecking": "yes",
        "ConnectTimeout": 2 * seconds,
        "ServerAliveInterval": seconds,
        "ServerAliveCountMax": 3,
    }
    variables = [f"{key}={os.environ[key]}" for key in _FORWARDED_VARIABLES if key in os.environ]
    remote = ["exec", "env", *variables, settings.remote_python, "-m", supervisor.__name__, *flags]
    return [
        "ssh",
        "-T",
        *(["-F", str(settings.ssh_config)] if settings.ssh_config else []),
        *(part for name, value in options.items() for part in ("-o", f"{name}={value}")),
        *(["-l", address.user] if address.user else []),
        "--",
        address.host.strip("[]"),
        shlex.join(remote),
    ]


def _exit_on_signal(number: int, _frame: object) -> None:
    _say(f"Received {signal.Signals(number).name}; ending the workers.")
    sys.exit(128 + number)


def _relay(source: IO[bytes], sink: IO[str], index: int) -> None:
    with source:
        for line in source:
            # Keep reading if our own output has closed, or the worker would block on its pipe.
            with contextlib.suppress(OSError):
                sink.write(f"[worker {index}] {line.decode(errors='replace').rstrip()}\n")
                sink.flush()


def _say(message: str) -> None:
    print(f"multi-gpu-train: {message}", file=sys.stderr, flush=True)
