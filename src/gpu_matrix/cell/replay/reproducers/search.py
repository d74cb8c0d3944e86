"""Tries candidates on both sides, once the program has ended, and keeps those that confirm."""

import io
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stdout, suppress

from gpu_matrix.cell.replay.initial import Initializers
from gpu_matrix.cell.replay.reproducers import layers, training
from gpu_matrix.cell.replay.reproducers.outputs import shows_the_change
from gpu_matrix.cell.replay.reproducers.source import SEEDING, NotStockError, script
from gpu_matrix.cell.replay.side import Call, Sample, Side
from gpu_matrix.cell.replay.sites import LOSS, Activity, Stage
from gpu_matrix.cell.reports import wait_for_the_host
from gpu_matrix.protocol import SUSPECTS_FILE, Report, Reproduction, Suspect
from multi_gpu.compat import KERAS_3, keras

_MOST_CANDIDATES = 12


def search(side: Side, initializers: Initializers, patches: ExitStack) -> None:
    """The leader runs what the follower sends it. The host ends both processes."""
    patches.close()
    side.channel.send({"kind": "keras", "is_3": KERAS_3})
    as_tf_keras = not (side.channel.receive()["is_3"] and KERAS_3)
    while side.leads:
        asked = side.channel.receive()
        side.channel.send({"kind": "printed", "outputs": _printed(asked["source"], asked["seeds"])})
    suspects = [Suspect(**each) for each in wait_for_the_host(side.folder / SUSPECTS_FILE)]
    calls = {call.number: call for call in side.calls.values()}
    sources = [
        [
            script(body, as_tf_keras)
            for body in _candidates(each, suspects, calls[each.call], initializers)
        ]
        for each in suspects
    ]
    deadline = time.monotonic() + side.request.limits.search_seconds
    for number, candidates in enumerate(sources):
        # Each suspect gets its share of the time that is left.
        own_deadline = time.monotonic() + (deadline - time.monotonic()) / (len(sources) - number)
        for source in candidates:
            if outputs := _confirm(side, source):
                side.report(Report(reproduction=Reproduction(number, source, *outputs)))
            if outputs or time.monotonic() > own_deadline:
                break
    side.report(Report(has_searched=True))


def _candidates(
    suspect: Suspect, all_suspects: Sequence[Suspect], call: Call, initializers: Initializers
) -> list[str]:
    """The simplest comes first."""
    blamed = {maker for each in all_suspects for maker in each.source.split(" or ")}
    samples = sorted(call.samples.values(), key=lambda each: not _is_about(each, suspect))
    bodies: list[str] = []
    for maker in suspect.source.split(" or "):
        with suppress(Exception):  # A model that we cannot describe gets no reproducer.
            if maker.startswith("initializer "):
                bodies += _for_initializer(suspect, call, initializers)
            else:
                bodies += _for_part(maker, suspect, samples[0], blamed)
    return list(dict.fromkeys(bodies))[:_MOST_CANDIDATES]


def _is_about(sample: Sample, suspect: Suspect) -> bool:
    return (sample.activity is Activity.TEST) == (Activity.TEST.label_suffix in suspect.site)


def _for_part(maker: str, suspect: Suspect, sample: Sample, blamed: set[str]) -> Iterator[str]:
    inventory = sample.inventory
    differing = [entry.layer for entry in inventory.layers if entry.label in blamed]
    for layer in (entry.layer for entry in inventory.layers if entry.label == maker):
        for call in (call for call in sample.layer_calls if call.layer is layer):
            trains = sample.activity is Activity.TRAIN or bool(inventory.optimizers)
            yield from layers.candidates(
                call, Stage(suspect.stage), suspect.detail, trains, differing
            )
    for label, optimizer in inventory.optimizers.values():
        if label == maker:
            yield from training.for_optimizer(optimizer)
    if maker == LOSS:
        for loss, truth, output in sample.losses:
            yield from training.for_function(loss, truth, output, is_loss=True)
    if sample.batch is not None and (maker == LOSS or maker.startswith("metric ")):
        yield from training.for_compiled(inventory.layers[0].layer, sample.batch, maker)


def _for_initializer(suspect: Suspect, call: Call, initializers: Initializers) -> Iterator[str]:
    variable = call.observations.owner_of(suspect.site)
    with suppress(NotStockError):
        yield training.for_initializer(initializers.of(variable), tuple(variable.shape))
    for sample in call.samples.values():
        entry = sample.inventory.weight(variable)
        makers = [
            e.layer for e in sample.inventory.layers if entry and e.label == entry.facts.maker
        ]
        for layer_call in (each for each in sample.layer_calls if each.layer in makers):
            yield layers.initial_weights(layer_call)


def _confirm(side: Side, source: str) -> tuple[str, str] | None:
    def printed(*seeds: int) -> tuple[list[str], list[str]]:
        side.channel.send({"kind": "print", "source": source, "seeds": seeds})
        new = _printed(source, seeds)
        return side.channel.receive()["outputs"], new

    old, new = printed(0)
    is_half = "float16" in source
    if shows_the_change(old, new, is_half, is_final=False):
        more_old, more_new = printed(1, 2, 3)
        if more_old and more_new and shows_the_change(old + more_old, new + more_new, is_half):
            return old[0], new[0]
    return None


def _printed(source: str, seeds: Sequence[int]) -> list[str]:
    """What a candidate prints under each seed, unless the first two show that none matters."""
    outputs: list[str] = []
    for seed in seeds:
        keras.backend.clear_session()
        keras.backend.set_floatx("float32")
        keras.mixed_precision.set_global_policy("float32")
        reseeded = source.replace(SEEDING.format(0), SEEDING.format(seed))
        try:
            with redirect_stdout(io.StringIO()) as output:
                exec(compile(reseeded, "reproducer.py", "exec"), {"__name__": "__main__"})
        except Exception:
            return []
        outputs.append(output.getvalue())
        if outputs[1:] == outputs[:1]:
            break
    return outputs
