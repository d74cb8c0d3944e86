"""Trains one model or program as a user's script would, or sums up what each model computes."""

import argparse
import json
import random
import traceback
from pathlib import Path
from unittest import mock

import more_models  # noqa: F401  (registers its cases)
import numpy as np
import programs
import tensorflow as tf
from conformance.models import CASES, inputs, stock_layers
from conformance.registry import Draw

from multi_gpu.compat import keras

FAMILIES = (keras.layers, keras.optimizers)
# A change in a random layer takes about 20 steps to tell from another seed. An epoch has three.
EPOCHS = 7


def build(case):
    """In float32, which is what people train in, unless the case is about another precision."""
    keras.backend.clear_session()
    keras.mixed_precision.set_global_policy("float32" if case.policy == "float64" else case.policy)
    keras.utils.set_random_seed(1)
    rows = case.rows or 2 * case.batch_size + (0 if case.whole_batches else 3)
    return case.build(Draw(rows))


def train(name, hidden, oldest_minor):
    """Both releases of a pair must build the same model, from the parts that both have."""
    for family in FAMILIES:
        for part in hidden:
            vars(family).pop(part, None)
    inputs.keras_3_up_to = stock_layers.keras_3_up_to = lambda minor: oldest_minor <= minor
    model, (x, *rest) = build(CASES[name])
    given = dict(zip(("y", "sample_weight"), rest, strict=False))
    model.fit(x, **given, batch_size=CASES[name].batch_size, epochs=EPOCHS, verbose=0)
    if not CASES[name].trains_only:
        model.evaluate(x, **given, batch_size=CASES[name].batch_size, verbose=0)
        model.predict(x, batch_size=CASES[name].batch_size, verbose=0)


def digest(case):
    """A few eager steps. They cost a fraction of a replay, and tell whether one is needed."""
    model, data = build(case)
    batches = list(tf.data.Dataset.from_tensor_slices(as_tuples(data)).batch(case.batch_size))

    def logs(step, batch):
        model.reset_metrics()
        return step(batch)

    values = [logs(model.train_step, batches[0])]
    before = model.get_weights()
    values += [before, logs(model.train_step, batches[-1])]
    values += [new - old for old, new in zip(before, model.get_weights(), strict=True)]
    if not case.trains_only:
        values += [logs(model.test_step, batches[-1]), model.predict_step(batches[-1])]
    flat = (np.ravel(np.asarray(each, np.float64)) for each in tf.nest.flatten(values))
    return [
        [float(np.abs(each).sum()), float(each @ np.cos(np.arange(each.size)))] for each in flat
    ]


def as_tuples(data):
    if isinstance(data, dict):
        return {name: as_tuples(part) for name, part in data.items()}
    return tuple(map(as_tuples, data)) if isinstance(data, list | tuple) else data


def digest_all(output, only):
    found = json.loads(output.read_bytes())["cases"] if output.exists() else {}
    for name, case in CASES.items():
        if name in found or (only and name not in only):
            continue
        # Every layer gets one seed, however many others this release has drawn before it.
        with mock.patch.object(random, "randint", lambda *_: 7):
            try:
                found[name] = case.unsupported or digest(case)
            except Exception as error:
                traceback.print_exc()
                found[name] = f"it fails with {type(error).__name__}"
    parts = sorted({part for family in FAMILIES for part in dir(family) if part[0].isupper()})
    output.write_text(json.dumps({"parts": parts, "cases": found}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--digests", type=Path)
    parser.add_argument("--only", nargs="*", default=[])
    parser.add_argument("--case")
    parser.add_argument("--hide", nargs="*", default=[])
    parser.add_argument("--oldest-minor", type=int)
    args = parser.parse_args()
    if args.digests:
        digest_all(args.digests, args.only)
    elif args.case not in CASES:
        getattr(programs, args.case)()
    else:
        train(args.case, args.hide, args.oldest_minor)
