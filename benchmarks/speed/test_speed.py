"""The wrapper against plain Keras and MirroredStrategy. Run it with `nox -s speed`.

A round gives every contestant a turn, in one process, and each ratio is the median of the rounds'
ratios. Timings are recorded, never asserted.
"""

import statistics

import pytest

ROWS = 128
# (rounds, steps in a turn)
MODELS = {"mnist_cnn": (24, 4), "resnet56": (8, 1), "transformer": (12, 1), "gru": (24, 8)}

each_model = pytest.mark.parametrize("model", MODELS)


def rivals_for(model):
    # MirroredStrategy cannot run a stateful RNN.
    return ["plain"] if model == "gru" else ["plain", "mirrored"]


def interleaved(benchmark, rivals, rounds, seconds_of):
    """Each contestant's time in each round, and the wrapper's ratios to its rivals."""
    ways = [*rivals, "wrapper", "fixed"]
    seconds = {way: [] for way in ways}

    def take_turns():
        for way in ways:
            seconds[way].append(seconds_of(way))
        ways.append(ways.pop(0))  # so that no one always goes first

    benchmark.pedantic(take_turns, rounds=rounds)
    assert all(min(times) > 0 for times in seconds.values())
    benchmark.extra_info.update(seconds=seconds)
    return {
        f"{rivals[0]}_ms": 1e3 * statistics.median(seconds[rivals[0]]),
        **{
            f"{way}/{rival}": statistics.median(
                ours / theirs for ours, theirs in zip(seconds[way], seconds[rival], strict=True)
            )
            for way in ("wrapper", "fixed")
            for rival in rivals
        },
    }


@each_model
@pytest.mark.parametrize("devices", [1, 2, 4], ids="{}devices".format)
@pytest.mark.parametrize("onednn", [True, False], ids=["onednn_on", "onednn_off"])
def test_step_time(benchmark, process, record, model, devices, onednn):
    rounds, steps = MODELS[model]
    with process(devices, onednn) as call:
        for way in (*rivals_for(model), "wrapper", "fixed"):
            call("start", way, model, ROWS, devices)
            call("step_seconds", way, 1)
        figures = interleaved(
            benchmark, rivals_for(model), rounds, lambda way: call("step_seconds", way, steps)
        )
    record(call.simulated, **figures)


@each_model
def test_time_to_the_first_step(benchmark, process, record, model):
    """From building the model to the end of its first step, each time in a new process."""
    simulated = set()

    def seconds_of(way):
        with process(4, onednn=True) as call:
            simulated.add(call.simulated)
            return call("start", way, model, ROWS, 4)

    figures = interleaved(benchmark, rivals_for(model)[-1:], 3, seconds_of)
    record(simulated.pop(), **figures)


def alone(process, way, model, rows, devices, shards=4):
    """The memory of one contestant in a process of its own."""
    with process(devices, onednn=True) as call:
        before = call("peak_bytes")
        call("start", way, model, rows, devices, shards)
        call("step_seconds", way, 3)
        peak = call("peak_bytes")
    assert peak > before
    return {"peak": peak, "growth": peak - before, "simulated": call.simulated}


@each_model
def test_peak_memory(benchmark, process, record, model):
    plain, wrapper, fixed = benchmark.pedantic(
        lambda: [alone(process, way, model, ROWS, 4) for way in ("plain", "wrapper", "fixed")]
    )
    ratios = {
        "wrapper/plain": wrapper["peak"] / plain["peak"],
        "fixed/plain": fixed["peak"] / plain["peak"],
    }
    record(plain["simulated"], plain_mb=plain["peak"] / 1e6, **ratios)


@pytest.mark.parametrize("model", ["mnist_cnn", "gru"])
@pytest.mark.parametrize("way", ["plain", "fixed"])
def test_ten_times_the_rows(benchmark, process, record, way, model):
    """Each size has a process of its own, for the sake of its memory, and the two take turns."""
    with process(4, onednn=True) as small, process(4, onednn=True) as large:
        before = small("peak_bytes"), large("peak_bytes")
        small("start", way, model, ROWS, 4)
        large("start", way, model, 10 * ROWS, 4)
        ratios = []
        benchmark.pedantic(
            lambda: ratios.append(large("step_seconds", way, 1) / small("step_seconds", way, 10)),
            rounds=15,
        )
        memory = (large("peak_bytes") - before[1]) / (small("peak_bytes") - before[0])
    assert memory > 1
    record(small.simulated, time=statistics.median(ratios), memory=memory)


def test_shards_on_one_device_share_memory(benchmark, process, record):
    plain, fixed = benchmark.pedantic(
        lambda: [alone(process, way, "mnist_cnn", 10 * ROWS, 1) for way in ("plain", "fixed")]
    )
    record(plain["simulated"], memory=fixed["growth"] / plain["growth"])


@each_model
def test_work_and_traffic(benchmark, process, record, model):
    layouts = [(devices, shards) for devices in (2, 4, 8) for shards in (None, 8)]
    with process(8, onednn=False) as call:
        results = benchmark.pedantic(
            lambda: [call("scaling", model, ROWS, *layout) for layout in layouts]
        )
    figures = {}
    for (devices, shards), (work, traffic) in zip(layouts, results, strict=True):
        assert 1 <= work + 1e-9 <= 1.1
        label = f"{devices}{'_fixed' if shards else ''}"
        figures |= {f"work_{label}": work, f"traffic_{label}": traffic}
    record(call.simulated, **figures)
