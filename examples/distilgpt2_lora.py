"""Fine-tune distilgpt2 with LoRA on raw strings, on two devices. Then verify it, and generate.

It downloads the model from Hugging Face, and needs:
    pip install keras-hub "keras<3.16" "tokenizers<1" huggingface_hub safetensors

With two GPUs:  python examples/distilgpt2_lora.py
Without:        MULTI_GPU_SIMULATE=2 python examples/distilgpt2_lora.py
"""

from multi_gpu import to_multi_gpu, verify  # first, so that it can set up simulated devices

# isort: split
import keras
import keras_hub

ANIMALS = ["cat", "dog", "horse", "owl", "fox", "goat", "duck", "bear"]
texts = [f"Report on the {animal}: all is well, over and out." for animal in ANIMALS]

keras.utils.set_random_seed(0)
model = keras_hub.models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2")
model.preprocessor.sequence_length = 16
model.backbone.enable_lora(rank=4)
model.compile(keras.optimizers.Adam(1e-2), sampler="greedy")

parallel = to_multi_gpu(model, n_gpus=2)
losses = parallel.fit(texts, batch_size=8, epochs=20, verbose=0).history["loss"]
print(f"first loss: {losses[0]:.3f}")
print(f"last loss: {losses[-1]:.3f}")
print(verify(model, texts, n_gpus=2))
print(model.generate("Report on the sheep:", max_length=16))
