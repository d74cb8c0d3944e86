"""How many programs the fuzzer needs to find each fault that is planted in a rule.

    python -m benchmarks.fuzz.planted [--programs 2000]

Exits with 1 unless it finds the gather fault and at least 18 of the 20 others.
"""

import argparse
import sys
from unittest import mock

from multi_gpu.partition.rules import RULES
from tests.multi_gpu.fuzz.comparing import fuzzing, verdict_on
from tests.multi_gpu.fuzz.generating import program_of

from .faults import GATHER_FAULT, PLANTED

LEAST_FOUND = 18


def verdict_with(faults, program):
    def faulty(rule, change):
        return lambda node: change(node, list(rule(node)))

    with mock.patch.dict(RULES, {op: faulty(RULES[op], change) for op, change in faults}):
        return verdict_on(program)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=2000)
    hidden = GATHER_FAULT | PLANTED
    with fuzzing():
        for seed in range(parser.parse_args().programs):
            program = program_of(seed)
            # Most programs meet none of the faults, which one run with them all shows.
            if not verdict_with(hidden.values(), program).is_fault or verdict_on(program).is_fault:
                continue
            for name, fault in list(hidden.items()):
                if (verdict := verdict_with([fault], program)).is_fault:
                    print(f"program {seed + 1:4} {verdict.kind:7}  {name}", flush=True)
                    del hidden[name]
            if not hidden:
                break
    found = len(PLANTED.keys() - hidden.keys())
    print(f"Found {found} of {len(PLANTED)} planted faults. Missed: {list(hidden) or 'none'}.")
    return found < LEAST_FOUND or not hidden.keys().isdisjoint(GATHER_FAULT)


if __name__ == "__main__":
    sys.exit(main())
