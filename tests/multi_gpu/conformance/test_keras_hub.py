"""keras-hub's models, with tiny random backbones. `nox -s keras_hub` installs what they need."""

import numpy as np
import pytest

from multi_gpu import placement, to_multi_gpu, verify, weights_sha256
from multi_gpu.compat import graphs, keras
from multi_gpu.diagnostics.placement.executed import tally

hub = pytest.importorskip("keras_hub")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning")]

ROWS, TOKENS, WORDS = 8, 6, 20
SIZES = {"vocabulary_size": WORDS, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}
GROUPED_HEADS = {"num_query_heads": 4, "num_key_value_heads": 2}
random = np.random.default_rng(0)
ids = random.integers(WORDS, size=(ROWS, TOKENS), dtype="int32")
mask = np.arange(TOKENS) < random.integers(2, TOKENS + 1, (ROWS, 1))
text = {"token_ids": ids, "padding_mask": mask}


def gpt2(preprocessor=None):
    backbone = hub.models.GPT2Backbone(**SIZES, num_heads=2, max_sequence_length=TOKENS)
    return hub.models.GPT2CausalLM(backbone, preprocessor), text, ids


def llama():
    return hub.models.LlamaCausalLM(hub.models.LlamaBackbone(**SIZES, **GROUPED_HEADS)), text, ids


def mixtral():
    backbone = hub.models.MixtralBackbone(**SIZES, **GROUPED_HEADS, num_experts=4, top_k=2)
    return hub.models.MixtralCausalLM(backbone), text, ids


def bert():
    backbone = hub.models.BertBackbone(**SIZES, num_heads=2, max_sequence_length=TOKENS)
    return (
        hub.models.BertTextClassifier(backbone, WORDS),
        text | {"segment_ids": ids % 2},
        ids[:, 0],
    )


def t5():
    backbone = hub.models.T5Backbone(**SIZES, num_heads=2)
    logits = backbone.token_embedding(backbone.output["decoder_sequence_output"], reverse=True)
    model = keras.Model(backbone.input, logits)
    model.backbone = backbone
    sides = ("encoder", "decoder")
    return model, {f"{side}_{key}": value for side in sides for key, value in text.items()}, ids


def vit():
    backbone = hub.models.ViTBackbone((8, 8, 3), 4, 1, 2, 16, 32, dropout_rate=0.1)
    images = np.random.default_rng(0).normal(size=(ROWS, 8, 8, 3)).astype("float32")
    return hub.models.ViTImageClassifier(backbone, WORDS), images, ids[:, 0]


def trained(make, lora, wrap):
    keras.utils.set_random_seed(0)
    model, x, y = make()
    if lora:
        model.backbone.enable_lora(2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.SGD(0.1), loss=loss, jit_compile=False)
    before = weights_sha256(model)
    wrap(model).fit(x, y, batch_size=ROWS, epochs=2, shuffle=False, verbose=0)
    assert weights_sha256(model) != before
    return model


@pytest.mark.parametrize(
    ("make", "lora"),
    [
        *((make, False) for make in (gpt2, llama, mixtral, bert, t5, vit)),
        *((make, True) for make in (gpt2, llama, bert)),
    ],
)
def test_a_model_keeps_both_promises(make, lora):
    plain = trained(make, lora, lambda model: model)
    one, four = (trained(make, lora, lambda m, n=n: to_multi_gpu(m, n, shards=4)) for n in (1, 4))
    assert weights_sha256(one) == weights_sha256(four)
    for ours, theirs in zip(four.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_verify_and_placement_take_raw_strings():
    pieces = ["!", "a", "b", "Ġ", "ab", "<|endoftext|>"]
    tokenizer = hub.models.GPT2Tokenizer({p: at for at, p in enumerate(pieces)}, ["a b"])
    model = gpt2(hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=TOKENS))[0]
    texts = ["ab a b", "a", "b ab", "ab ab"] * 2
    assert verify(model, texts, n_gpus=4).ok
    assert placement(to_multi_gpu(model, 4), texts).busiest_work_share < 0.3


SAMPLERS = {
    "greedy": lambda: "greedy",
    "top_k": lambda: hub.samplers.TopKSampler(k=3, seed=1),
    "top_p": lambda: hub.samplers.TopPSampler(p=0.8, seed=1),
    "beam": lambda: hub.samplers.BeamSampler(num_beams=2),
}


@pytest.mark.parametrize(
    ("make", "sampler", "stop", "xla"),
    [
        *((gpt2, sampler, (3, 4, 5), False) for sampler in SAMPLERS),
        (gpt2, "top_k", None, True),
        (llama, "greedy", None, False),
        (mixtral, "top_k", (3,), False),
    ],
)
def test_generate_spreads_its_prompts_and_gives_the_same_tokens(
    make, sampler, stop, xla, xla_allowed
):
    def tokens(wrap):
        keras.utils.set_random_seed(0)
        model = make()[0]
        model.compile(sampler=SAMPLERS[sampler](), jit_compile=xla)
        handle = wrap(model)
        return [handle.generate(text, stop_token_ids=stop) for _ in range(2)]

    with graphs.executed_graphs() as functions:
        ours = tokens(lambda model: to_multi_gpu(model, 4))
    np.testing.assert_equal(ours, tokens(lambda model: model))
    ran = [node for each in functions for graph in each.partition_graphs for node in graph.node]
    assert len({node.device for node in ran}) >= 4
    if not xla:  # which hides the products in its clusters
        flops = [work.flops for work in tally(functions).values()]
        assert max(flops) < 0.3 * sum(flops)
