"""Full-size models without their values, against the manifests of Ollama's converter tests."""

import json
import re

import pytest

from refold.layouts.gguf.writing import weights_and_config, with_tokenizer
from refold.model.options import Options
from refold.pipeline.reading import open_source, read_content, start_job
from refold.tensors.codec import F16
from tests.layouts.gguf import home_made
from tests.support import models, sparse

# The vendors' published sizes, where no real config is at hand.
PHI_3_128K = {
    "max_position_embeddings": 131072,
    "sliding_window": 262144,
    "rope_scaling": {"type": "su", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
}
QWEN = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
COMMAND_R = {"model_type": "cohere", "rope_theta": 8e6, "model_max_length": 131072}
MANIFESTS = {
    "Meta-Llama-3-8B-Instruct": ("llama-3-8b", {}),
    "Mixtral-8x7B-Instruct-v0.1": ("mixtral-8x7b-dolphin", {}),
    "gemma-2b-it": ("gemma-2b", {}),
    "Phi-3-mini-128k-instruct": ("phi-3-mini-merge", PHI_3_128K),
    "Qwen2.5-0.5B-Instruct": (None, QWEN),
    "c4ai-command-r-v01": (None, COMMAND_R),
}


def save_without_values(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    settings = {key: value for key, value in config.items() if key != "rope_scaling"}
    with models.torch.device("meta"):
        model = models.transformers.AutoModelForCausalLM.from_config(
            models.transformers.AutoConfig.for_model(**settings)
        )
    shapes = {name: ("BF16", tuple(p.shape)) for name, p in model.named_parameters()}
    sparse.write_sparse(folder / "model.safetensors", shapes)


@pytest.mark.parametrize("name", MANIFESTS)
def test_names_and_keys_agree(real, tmp_path, name):
    manifest = json.loads((real / "gguf-manifests" / f"{name}.json").read_text())
    source, changes = MANIFESTS[name]
    config = (models.config_of(real / source) if source else {}) | changes
    config.pop("auto_map", None)
    save_without_values(tmp_path / "hf", config)
    if manifest["tokenizer.ggml.model"] == "llama":
        home_made.save_sentencepiece(tmp_path / "hf")
    else:
        home_made.save_bpe(tmp_path / "hf", manifest.get("tokenizer.ggml.pre", "llama-bpe"))
    job = start_job(Options(dtype=F16), reads_values=False)
    model = read_content(open_source(tmp_path / "hf", job))
    ours = with_tokenizer(weights_and_config(model, job), model, job)

    tensors = {key for key in manifest if key.endswith((".weight", ".bias"))}
    if name.startswith("c4ai"):  # this manifest lists only some of the tensors
        assert tensors <= ours.tensors.keys()
        assert {re.sub(r"\d+", "0", key) for key in ours.tensors} - tensors == {"token_embd.weight"}
    else:
        assert ours.tensors.keys() == tensors
    # The ids and the lists are those of the real tokenizer, which is not at hand.
    of_the_vocabulary = re.compile(
        r"tokenizer\.ggml\.(?!model|pre)|general\.(parameter_count|name)"
    )
    for key in manifest.keys() - tensors:
        if not of_the_vocabulary.match(key):
            value, expected = ours.metadata[key].plain, manifest[key]
            assert value == (expected if isinstance(value, str) else float(expected)), key
