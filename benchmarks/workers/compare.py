"""Times a step on two workers: the wrapper's `fit` against a MultiWorkerMirroredStrategy loop.

    python benchmarks/workers/compare.py

Each contender is a pair of processes on loopback with one CPU device each. The pairs take turns,
so that a change in the machine's speed reaches all alike.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path

BASELINE = "strategy"
CONTENDERS = {
    BASELINE: "MultiWorkerMirroredStrategy loop",
    "wrapper": "to_multi_gpu and fit",
    "shards": "to_multi_gpu and fit, shards=2",
}


def start_pair(contender: str, options: argparse.Namespace) -> list[subprocess.Popen[str]]:
    with socket.create_server(("", 0)) as first, socket.create_server(("", 0)) as second:
        cluster = {"worker": [f"localhost:{s.getsockname()[1]}" for s in (first, second)]}
    script = Path(__file__).with_name("worker.py")
    arguments = [contender, options.model, options.batch_size, options.steps, options.rounds + 1]
    return [
        subprocess.Popen(
            [sys.executable, script, *map(str, arguments)],
            env=os.environ
            | {
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": i}}
                ),
                "CUDA_VISIBLE_DEVICES": "-1",
                "MULTI_GPU_SIMULATE": "1",
                "MULTI_GPU_TIMEOUT": "600",
                "TF_CPP_MIN_LOG_LEVEL": "3",
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(2)
    ]


def time_round(pair: list[subprocess.Popen[str]]) -> float:
    """Seconds a step, on the slower worker."""
    for worker in pair:
        print(file=worker.stdin, flush=True)
    answers = [worker.stdout.readline() for worker in pair]
    if not all(answers):
        sys.exit("A worker failed; its error is above.")
    return max(map(float, answers))


def measure(options: argparse.Namespace) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        pairs = {}
        for name in CONTENDERS:
            pairs[name] = start_pair(name, options)
            for worker in pairs[name]:
                stack.callback(worker.wait)
                stack.callback(worker.kill)
        times: dict[str, list[float]] = {name: [] for name in pairs}
        for number in range(options.rounds + 1):
            for name in list(pairs)[:: -1 if number % 2 else 1]:
                times[name].append(time_round(pairs[name]))
    return {name: seconds[1:] for name, seconds in times.items()}  # the first round is warm-up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=["mnist_cnn", "resnet56"], default="mnist_cnn")
    parser.add_argument("--batch-size", type=int, default=128, help="over both workers")
    parser.add_argument("--steps", type=int, default=10, help="in a round")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.rounds < 2 or options.steps < 1 or options.batch_size < 2 or options.batch_size % 2:
        parser.error("needs two rounds, one step and an even batch size")
    times = measure(options)

    print(f"{options.model}, batch {options.batch_size}, 2 workers, simulated: one CPU device each")
    print(f"{'':34}{'ms a step':>10}{'ratio':>7}  quartiles of {options.rounds} rounds")
    for name, label in CONTENDERS.items():
        ratios = [own / base for own, base in zip(times[name], times[BASELINE], strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        quartiles = "" if name == BASELINE else f"  {low:.2f} to {high:.2f}"
        step = 1000 * statistics.median(times[name])
        print(f"{label:34}{step:10.1f}{median:7.2f}{quartiles}")


if __name__ == "__main__":
    main()
