"""Compares random programs, wrapped and plain, and prints a test for each that differs.

    python -m benchmarks.fuzz.run [--programs 10000] [--first 0] [--log FILE]

Run it again to go on: seeds that passed are skipped, and those that failed are tried again.
Exits with 1 while a difference is left.
"""

import argparse
import contextlib
import faulthandler
import hashlib
import itertools
import json
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import multi_gpu
from tests.multi_gpu import fuzz
from tests.multi_gpu.fuzz.comparing import Verdict, fuzzing, verdict_on
from tests.multi_gpu.fuzz.generating import program_of
from tests.multi_gpu.fuzz.shrinking import shrink

# TensorFlow keeps a part of every graph, so the process starts afresh after so many programs.
PROGRAMS_IN_A_PROCESS = 500
MOST_SECONDS = 60


def code_digest():
    """Of the wrapper and the fuzzer, so that the log says what each program ran on."""
    roots = [Path(package.__file__).parent for package in (multi_gpu, fuzz)]
    paths = [path for root in roots for path in sorted(root.rglob("*.py"))]
    texts = (path.read_bytes() for path in paths if not path.name.startswith("test_"))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:8]


def records_in(log):
    """The latest record of each seed. A run that was killed may have left half a line."""
    lines = log.read_text().splitlines() if log.exists() else []
    return {r["seed"]: r for r in (json.loads(line) for line in lines if line.endswith('"}'))}


def restart(seed):
    os.execv(sys.executable, [*sys.orig_argv, f"--retry-from={seed}"])


@contextlib.contextmanager
def watchdog(program, write):
    """A step that hangs cannot be interrupted, so it is noted and the process starts afresh."""

    def give_up():
        seed = program.setting.seed
        write(program, Verdict("crashes", f"no result after {MOST_SECONDS} s"), 0)
        print(f"# Seed {seed} hangs\n{program.as_test(f'seed_{seed}')}", flush=True)
        faulthandler.dump_traceback()
        restart(seed + 1)

    timer = threading.Timer(MOST_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def writer(log, code):
    def write(program, verdict, seconds):
        setting = program.setting
        record = {"seed": setting.seed, "use": setting.use, "seconds": seconds}
        log.write(json.dumps(record := record | vars(verdict) | {"code": code}) + "\n")
        return record

    return write


def run_one(seed, shrinks, write):
    started = time.process_time()
    program = program_of(seed)
    with watchdog(program, write):
        verdict = verdict_on(program)
    record = write(program, verdict, round(time.process_time() - started, 3))
    if verdict.is_fault:
        print(f"# Seed {seed} {verdict.kind}: {verdict.detail!r}", flush=True)
        print((shrink(program) if shrinks else program).as_test(f"seed_{seed}"), flush=True)
    return record


def summarize(records):
    for field in ("kind", "use", "code"):
        print(f"{field}: {dict(Counter(record[field] for record in records).most_common())}")
    print(f"CPU: {sum(record['seconds'] for record in records) / 60:.1f} minutes")
    failed = [record["seed"] for record in records if Verdict(record["kind"]).is_fault]
    print(f"seeds with a difference: {failed or 'none'}")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=10_000, help="that plain Keras can run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--log", type=Path, default=Path("build/fuzz.jsonl"))
    parser.add_argument("--no-shrinking", action="store_true")
    parser.add_argument("--retry-from", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    earlier, code = records_in(options.log), code_digest()
    records, compared, fresh = [], 0, 0
    with fuzzing(), options.log.open("a", buffering=1) as log:
        log.write("\n")
        for seed in itertools.count(options.first):
            if compared == options.programs:
                break
            record = earlier.get(seed)
            if record is None or (Verdict(record["kind"]).is_fault and seed >= options.retry_from):
                if (fresh := fresh + 1) > PROGRAMS_IN_A_PROCESS:
                    print(f"{compared} programs compared", flush=True)
                    restart(seed)
                record = run_one(seed, not options.no_shrinking, writer(log, code))
            records.append(record)
            compared += record["kind"] != "invalid"
    return summarize(records)


if __name__ == "__main__":
    sys.exit(main())
