"""The rehearsal on small models of each kind. `nox -s rehearse` runs it on Keras 2 and 3."""

import functools
from collections import Counter
from types import SimpleNamespace

import pytest
import tensorflow as tf

from multi_gpu.compat import KERAS_3, graphs, keras
from multi_gpu.partition.emit import exchange, launches

from . import estimate, kernels, models, tracing
from .executed import add_logical_cpus
from .figures import Rehearsed, rehearse, rehearse_mirrored, transposed
from .tasks import ALL_REDUCE, FREE, LAUNCH, Input, Task, Work

add_logical_cpus()
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning")


def image_classifier(block):
    images = keras.Input((32, 32, 3))
    x = layers.Conv2D(64, 3)(layers.ZeroPadding2D()(images))
    for _ in range(2):
        x = block(x)
    pooled = layers.GlobalAveragePooling2D()(x)
    model = keras.Model(images, layers.Dense(10, "softmax", dtype="float32")(pooled))
    return models.classifier(model, keras.optimizers.SGD(0.1, 0.9), 64)


def residual(x):
    y = layers.BatchNormalization()(layers.Conv2D(64, 3, padding="same")(x))
    return layers.Activation("relu")(layers.Add()([x, y]))


def grouped(x):
    y = layers.LayerNormalization()(layers.Conv2D(64, 7, padding="same", groups=64)(x))
    return x + layers.Dense(64)(layers.Dense(256, "gelu")(y))


resnet, convnext = (functools.partial(image_classifier, block) for block in (residual, grouped))
transformer = functools.partial(models.decoder, 1, 256, 64, 8, words=100)
lora = functools.partial(models.decoder, 1, 768, 64, 8, words=4000, low_rank=True)
SENDS_LOOKUPS = pytest.mark.xfail(
    not KERAS_3, strict=True, reason="2.07 rings: Keras 2 updates an embedding from every lookup"
)


@pytest.mark.parametrize(
    ("make", "policy", "devices"),
    [
        pytest.param(models.mnist, "float32", 8, id="mnist"),
        pytest.param(convnext, "mixed_float16", 4, id="convnext"),
        pytest.param(transformer, "mixed_float16", 4, id="transformer"),
        pytest.param(models.lstm, "float32", 4, id="lstm", marks=SENDS_LOOKUPS),
        pytest.param(lora, "float32", 4, id="lora"),
        pytest.param(lora, "mixed_float16", 8, id="lora on 8"),
    ],
)
def test_a_step_stays_on_the_gpus_and_sends_at_most_two_rings(make, policy, devices):
    model, plain, wrapped = rehearse(make, policy, devices)
    assert wrapped.rings(model) <= 2
    plain_needs = set(plain.copies_to_host.values())
    copies = wrapped.copies_to_host.items()
    assert sum(tensor.size for tensor, user in copies if user not in plain_needs) < 4096
    assert kernels.missing_kernels(wrapped.tasks) <= kernels.missing_kernels(plain.tasks)
    assert (op_types(wrapped) - op_types(plain)).isdisjoint(kernels.REFUSE_DETERMINISM)


def op_types(step):
    ops = step.function.graph.get_operations()
    names = {name for op in ops for name in graphs.called_names(op)}
    inner = (node for name in names for node in graphs.definition(ops[0].graph, name).node_def)
    return {op.type for op in ops} | {node.op for node in inner}


def test_the_low_rank_model_trains_only_its_factors():
    assert {4} == {min(weight.shape) for weight in lora().model.trainable_weights}


@pytest.mark.parametrize("policy", tracing.POLICIES)
def test_twenty_layers_with_adam_take_a_few_launches(policy):
    _, plain, wrapped = rehearse(models.dense, policy, 4, jit_compile=True)
    assert (plain.counts.launches, plain.counts.unfused_ops) == ([1], [0])
    assert wrapped.counts.launches[0] <= 4
    assert wrapped.counts.launches[1:] == [1, 1, 1]
    assert max(wrapped.counts.unfused_ops) <= 5
    assert wrapped.round_trips == [0] * 4


@pytest.mark.parametrize("policy", tracing.POLICIES)
def test_each_batch_norm_takes_two_exchanges_of_two_waits_and_two_launches(policy):
    counts = rehearse(resnet, policy, 4, jit_compile=True)[2].counts
    # The weights are relayed in three waits. The last gradients take three, and the step's end one.
    assert (counts.exchanges, counts.waits) == (2 * 2 + 1, 3 + 2 * 2 * 2 + 4)
    assert counts.launches[1:] == [2 * 2 + 1] * 3
    assert counts.launches[0] <= counts.launches[1] + 3


def test_without_xla_batch_norm_takes_three_exchanges_and_keeps_plain_keras_layouts():
    _, plain, wrapped = rehearse(resnet, "float32", 4, jit_compile=False)
    assert wrapped.counts.exchanges == 2 * 3 + 1
    assert transposed(plain, wrapped) <= 1.1


def test_statistics_that_go_through_the_first_gpu_take_more_launches(monkeypatch):
    monkeypatch.setattr(exchange, "FAST_ALL_REDUCE_ON", ())
    counts = rehearse(resnet, "float32", 2, jit_compile=True)[2].counts
    assert counts.launches[0] > 1.5 * counts.launches[1] > 1.5 * 5


@pytest.mark.parametrize(("least_bytes", "is_early"), [(2**18, True), (2**40, False)])
def test_most_gradients_leave_during_the_backward_pass(monkeypatch, least_bytes, is_early):
    monkeypatch.setattr(launches, "LEAST_GRADIENT_BYTES", least_bytes)
    make = functools.partial(models.decoder, 2, 256, 16, 2, words=100)
    share = rehearse(make, "float32", 2, jit_compile=True)[2].counts.early_gradients
    assert share > 2 / 3 if is_early else share == 0


def test_frozen_weights_cost_no_round_trip():
    assert rehearse(lora, "float32", 2, jit_compile=True)[2].round_trips == [0, 0]
    # This op looks for writes. If it took its operands in host memory, it would get copies of them.
    check = kernels.gpu_kernel(tf.compat.v1.NodeDef(op="_ScopedAllocatorConcat"))
    assert (check.device_type, check.host_memory_arg) == ("GPU", [])


def test_weights_leave_in_the_order_in_which_the_shards_need_them():
    def make():
        hidden = [layers.Dense(2048), layers.BatchNormalization(), layers.Dense(4096)]
        model = keras.Sequential([keras.Input((16,)), *hidden, layers.Dense(10, "softmax")])
        return models.classifier(model, keras.optimizers.SGD(), 64)

    def earlier(task):
        return {each for given in task.inputs for each in (given.task, *earlier(given.task))}

    tasks = rehearse(make, "float32", 2, jit_compile=True)[2].tasks
    sent = {g.size: g.task for t in tasks for g in t.inputs if (g.task.device, t.device) == (0, 1)}
    first, second, third = (sent[4 * size] for size in (16 * 2048, 2048 * 4096, 4096 * 10))
    assert "ConcatV2" in {task.node.op for task in earlier(first)}  # It packs the small weights.
    assert first in earlier(second)
    assert second in earlier(third)


@pytest.mark.parametrize("policy", tracing.POLICIES)
def test_mirrored_strategy_fuses_little_and_sends_its_gradients_last(policy):
    counts = rehearse_mirrored(resnet, policy, 2).counts
    assert min(counts.unfused_ops) > max(100, 10 * max(counts.launches))
    assert counts.exchanges >= 2 * 2 + 1
    assert counts.early_gradients < 0.01


def test_a_gaussian_noise_layer_adds_nothing_to_what_is_sent():
    def sent(*noise):
        def make():
            last = layers.Dense(10, "softmax")
            model = keras.Sequential([keras.Input((4096,)), *(each(0.1) for each in noise), last])
            return models.classifier(model, keras.optimizers.SGD(), 64)

        return rehearse(make, "float32", 4, jit_compile=True)[2].counts.sent_bytes[0]

    assert sent(layers.GaussianNoise) < 1.01 * sent()


def test_the_estimate_charges_for_work_launches_waits_and_bytes():
    def task(device, kind, *inputs):
        work = Work(Counter({4: 3 * estimate.FLOPS[4]})) if kind == LAUNCH else Work()
        return Task(SimpleNamespace(), device, kind, [Input(*each) for each in inputs], work)

    first = task(0, LAUNCH)
    second = task(1, LAUNCH, (first, 0, 20))
    gate = task(0, FREE, (second, None, 0))
    sums = [
        task(at, ALL_REDUCE, (term, 0, 40), (gate, None, 0))
        for at, term in enumerate([first, second])
    ]
    for each in sums:
        each.group = sums
    costs = estimate.Costs(launch=0.1, unfused_op=0, wait=100, round_trip=0, lost_fusion=0)
    seconds = estimate.step_seconds([first, second, gate, *sums], costs, bytes_per_second=10)
    assert seconds == pytest.approx(2 * 3.1 + 4 * 100 + (20 + 40) / 10)


def test_a_missing_kernel_and_a_copy_to_the_host_are_seen():
    @tf.function
    def step(x):
        with tf.device(tracing.gpu_names(1)[0]):
            return tf.strings.as_string(x * 2)

    rehearsed = Rehearsed(step.get_concrete_function(tf.TensorSpec([100])), 1)
    assert kernels.missing_kernels(rehearsed.tasks) == {"AsString"}
    assert [(t.size, user) for t, user in rehearsed.copies_to_host.items()] == [(400, "AsString")]
    assert rehearsed.round_trips == [1]
