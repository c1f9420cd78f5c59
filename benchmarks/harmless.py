"""Measures differences that no file can mend, beside rounding to Q8_0.

python -m benchmarks.harmless TEXT
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import refold

FILES = ["*.json", "model.safetensors", "*.txt"]
# GPT-OSS's YaRN. Its heads have 64 values, as SmolLM2's do.
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


def load(folder, **changes):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **changes
    )
    return model.eval()


@torch.no_grad()
def log_probabilities(model, ids):
    return model(ids).logits[0].log_softmax(-1)


def kl(reference, other):
    return float((reference.exp() * (reference - other)).sum(-1).mean())


def rounded_to_q8_0(folder):
    with tempfile.TemporaryDirectory() as work:
        refold.convert(folder, f"{work}/q8_0.gguf", quant="q8_0")
        refold.convert(f"{work}/q8_0.gguf", f"{work}/back", dtype="f32")
        return load(f"{work}/back")


def with_truncation(folder):
    """Move each rotary frequency by as much as truncation moves GPT-OSS's."""
    config = transformers.GptOssConfig()
    yarn = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"]
    frequencies = {}
    for truncate in (True, False):
        config.rope_parameters = config.rope_parameters | YARN | {"truncate": truncate}
        frequencies[truncate], _ = yarn(config)
    model = load(folder)
    model.model.rotary_emb.inv_freq += frequencies[True] - frequencies[False]
    return model


CASES = [
    ("exact GELU for tanh", "openai-community/gpt2", lambda f: load(f, activation_function="gelu")),
    ("tanh GELU for exact", "EleutherAI/pythia-70m", lambda f: load(f, hidden_act="gelu_new")),
    ("YaRN's truncation", "HuggingFaceTB/SmolLM2-135M-Instruct", with_truncation),
]


def main(text):
    for title, name, change in CASES:
        folder = snapshot_download(name, allow_patterns=FILES)
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load(folder)
        others = {title: change(folder), "Q8_0": rounded_to_q8_0(folder)}
        context = min(model.config.max_position_embeddings, 4096)
        ids = tokenizer(Path(text).read_text()[: 8 * context], return_tensors="pt").input_ids
        reference = log_probabilities(model, ids[:, :context])
        for label, other in others.items():
            found = log_probabilities(other, ids[:, :context])
            lengths = sorted({512, 1024, context})
            figures = (f"{kl(reference[:n], found[:n]):.2g} over {n}" for n in lengths)
            print(f"{name}, {label}: KL {', '.join(figures)} tokens", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
