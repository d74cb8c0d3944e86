"""Prints what each model's step would do on GPUs. TF_USE_LEGACY_KERAS=1 chooses Keras 2.

nox -s rehearse -- --models resnet50 --devices 4 --mirrored
"""

import argparse
import gc

from . import figures, kernels
from .estimate import LINK_BYTES_PER_SECOND as LINKS
from .executed import MOST_GPUS
from .models import MODELS
from .tracing import POLICIES

COLUMNS = ("model", "policy", "way", "launches", "unfused ops", "compilations", "round trips")
COLUMNS += ("exchanges", "waits", "early gradients", "rings", *LINKS, "notes")


def cells_of(step, plain, model):
    counts = step.counts
    by_device = counts.launches, counts.unfused_ops, counts.compilations, step.round_trips
    cells = [" ".join(map(str, each)) for each in by_device]
    if step is plain:
        return [*cells, *[""] * (4 + len(LINKS))]
    cells += [counts.exchanges, counts.waits, f"{counts.early_gradients:.0%}"]
    cells.append(f"{step.rings(model):.2f}")
    return cells + ["{:.0%} to {:.0%}".format(*step.efficiency(plain, link)) for link in LINKS]


def print_rows(name, policy, devices, args):
    options = {"jit_compile": False} if args.layouts else {}
    model, plain, wrapped = figures.rehearse(MODELS[name], policy, devices, **options)
    missing = kernels.missing_kernels(wrapped.tasks) - kernels.missing_kernels(plain.tasks)
    notes = [f"no GPU kernel for {kind}" for kind in sorted(missing)]
    if args.layouts:
        notes.append(f"transposes {figures.transposed(plain, wrapped):.2f} times as much")

    def print_row(way, step, notes=()):
        cells = name, policy, way, *cells_of(step, plain, model), "; ".join(notes)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    print_row("plain", plain)
    print_row("wrapper", wrapped, notes)
    if args.mirrored:
        print_row("mirrored", figures.rehearse_mirrored(MODELS[name], policy, devices))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    counts = range(2, MOST_GPUS + 1)
    parser.add_argument("--devices", nargs="+", type=int, choices=counts, default=[4])
    parser.add_argument("--mirrored", action="store_true", help="also trace MirroredStrategy")
    parser.add_argument("--layouts", action="store_true", help="count transposes, without XLA")
    args = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}")
    for name in args.models:
        for policy in args.policies:
            for devices in args.devices:
                print_rows(name, policy, devices, args)
                gc.collect()


if __name__ == "__main__":
    main()
