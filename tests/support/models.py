"""Tiny models made by transformers, and ways to judge a folder by transformers alone."""

import copy
import json

from tests.support import oracles

torch = oracles.module("torch")
transformers = oracles.module("transformers")
safetensors_torch = oracles.module("safetensors.torch")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Every axis has its own size: 2 groups of 3 heads, each of 16.
SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 200,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_OWN_HEAD = {"head_dim": 24}
_EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3}
_GEMMA2 = {**_OWN_HEAD, "sliding_window": 5, "query_pre_attn_scalar": 24}
FAMILIES = {
    "llama": {},
    "mistral": {**_OWN_HEAD, "sliding_window": 5},
    "gemma": _OWN_HEAD,
    "gemma2": _GEMMA2,
    "gemma3_text": {**_GEMMA2, "num_hidden_layers": 7},
    "cohere": {},
    "phi": {},
    "phi3": {},
    "qwen2": {},
    "qwen3": _OWN_HEAD,
    "mixtral": _EXPERTS,
    "qwen3_moe": {**_OWN_HEAD, **_EXPERTS, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "gpt_oss": {**_OWN_HEAD, **_EXPERTS, "sliding_window": 5, "max_position_embeddings": 131072},
}
TOKENS = [[1, 17, 93, 5, 120, 64, 7, 33, 101, 48, 9, 77]]


def make_tiny(family, dtype="bfloat16", seed=0, **config):
    """Norms and biases are random too, so that no two tensors can be mistaken for each other."""
    config = copy.deepcopy(config)  # transformers changes nested values in place
    settings = transformers.AutoConfig.for_model(
        family, **SIZES | FAMILIES.get(family, {}) | config
    )
    model = transformers.AutoModelForCausalLM.from_config(settings)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            gain = "norm" in name and name.endswith("weight") and "gemma" not in family
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.1 + gain)
    return model.to(getattr(torch, dtype)).eval()


def save_tiny(folder, family, **options):
    make_tiny(family, **options).save_pretrained(folder)
    return folder


def load(folder, **options):
    """In float32. It fails if transformers misses a tensor or leaves one unused."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model.eval()


def logits(model_or_folder, tokens=TOKENS):
    model = (
        model_or_folder if isinstance(model_or_folder, torch.nn.Module) else load(model_or_folder)
    )
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits


def tensors(folder):
    """Every tensor of a folder's safetensors files, read without refold."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: t for file in files for name, t in safetensors_torch.load_file(file).items()}


def save(folder, state, config=None, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    copies = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    safetensors_torch.save_file(copies, folder / name, {"format": "pt"})
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def bytes_of(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_bits(actual, expected):
    """Two dicts of torch tensors have the same names, types, shapes and bytes."""
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert bytes_of(actual[name]) == bytes_of(tensor), name
