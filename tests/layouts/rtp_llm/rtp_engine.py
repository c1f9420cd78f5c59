"""A forward pass in NumPy that uses only RTP-LLM's tensors and config, one rank at a time."""

import json

import numpy as np

from tests.support.models import TOKENS, safetensors_torch, torch

QKV = "self_attention_weights.query_weight"
OUT = "self_attention_weights.attention_output_weight"
W1, W2, W3, W13 = (f"ffn_weights.intermediate_weight{n}" for n in ("", 2, 3, 13))
# Eight heads in two groups, so that four ranks have to share the key/value heads.
SIZES = {"hidden_size": 128, "num_attention_heads": 8, "rope_theta": 3000.0}


def index_of(folder):
    return json.loads((folder / "model.safetensors.index.json").read_text())


def stored_ranks(folder):
    """As the engine loads them: from the index's files, the keys with a rank's own prefix."""
    index = index_of(folder)
    stored = {}
    for file in set(index["weight_map"].values()):
        stored |= safetensors_torch.load_file(folder / file)
    count = int(index["__env__params__"]["TP_SIZE"])
    return [own(stored, rank) for rank in range(count)]


def own(stored, rank):
    prefix = f"rank_{rank:02d}_00_{rank:02d}."
    return {key.removeprefix(prefix): t for key, t in stored.items() if key.startswith(prefix)}


def _numbers(tensor):
    return tensor.double().numpy() if torch.is_tensor(tensor) else np.asarray(tensor, np.float64)


def _linear(x, rank, name):
    """Without the bias, which is added once to a sum over ranks."""
    kernel = rank[f"{name}.kernel"]
    if f"{name}.weight_only_quant_scale" in rank:
        smoothed = x / rank.get(f"{name}.smoother", 1)
        codes = kernel.reshape(kernel.shape[::-1])
        return smoothed @ codes.T * rank[f"{name}.weight_only_quant_scale"].ravel()
    return x @ kernel + _lora(x, rank, name)


def _lora(x, rank, name):
    a, b = (rank.get(f"{name}.kernel.lora_{factor}") for factor in "AB")
    return 0 if a is None else x @ a @ b


def _biased(x, rank, name):
    return _linear(x, rank, name) + rank.get(f"{name}.bias", 0)


def _all_reduce(parts, ranks, name):
    partial_sums = (_linear(part, rank, name) for part, rank in zip(parts, ranks, strict=True))
    return sum(partial_sums) + ranks[-1].get(f"{name}.bias", 0)


class Engine:
    def __init__(self, folder, adapter=None):
        """`adapter` has a mapping of stored keys to LoRA tensors for each rank."""
        self.config = json.loads((folder / "config.json").read_text())
        self.kind = self.config["model_type"]
        self.ranks = [
            {k: _numbers(t) for k, t in (rank | own(adapter[n] if adapter else {}, n)).items()}
            for n, rank in enumerate(stored_ranks(folder))
        ]

    def logits(self):
        config, ranks = self.config, self.ranks
        x = np.concatenate([rank["global.embedding"][TOKENS[0]] for rank in ranks], 1)
        x = x * (config["hidden_size"] ** 0.5 if self.kind == "gemma" else 1)
        for layer in range(config["num_hidden_layers"]):
            at = f"layers.{layer}."
            normed = [self.norm(x, rank[f"{at}pre_layernorm_weights.gamma"]) for rank in ranks]
            heads = [self.attend(n, rank, at) for n, rank in zip(normed, ranks, strict=True)]
            x = x + _all_reduce(heads, ranks, at + OUT)
            if self.kind != "cohere":
                normed = [self.norm(x, r[f"{at}post_layernorm_weights.gamma"]) for r in ranks]
            inner = [self.gated(n, rank, at) for n, rank in zip(normed, ranks, strict=True)]
            x = x + _all_reduce(inner, ranks, at + W2)
        gathered = np.concatenate([self.head(x, rank) for rank in ranks], 1)
        return gathered[:, : config["vocab_size"]] * config.get("logit_scale", 1)

    def norm(self, x, gamma):
        eps = self.config.get("rms_norm_eps", self.config.get("layer_norm_eps"))
        x = x - x.mean(-1, keepdims=True) if self.kind == "cohere" else x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma

    def attend(self, x, rank, at):
        size, heads = self.config["head_dim"], self.config["num_attention_heads"] // len(self.ranks)
        fused = _biased(x, rank, at + QKV).reshape(len(x), -1, size)
        groups = (fused.shape[1] - heads) // 2
        qk, v = fused[:, :-groups], fused[:, -groups:]
        if (gamma := rank.get(f"{at}self_attention_weights.qk_layernorm.gamma")) is not None:
            qk = self.norm(qk, gamma.reshape(-1, size))
        q, k = qk[:, :heads], qk[:, heads:]
        if f"{at}self_attention_weights.q_layernorm.gamma" in rank:
            q = self.norm(q, rank[f"{at}self_attention_weights.q_layernorm.gamma"])
            k = self.norm(k, rank[f"{at}self_attention_weights.k_layernorm.gamma"])
        q, k, v = self.rotate(q), *(t.repeat(heads // groups, 1) for t in (self.rotate(k), v))
        scores = np.einsum("thd,uhd->htu", q, k) / size**0.5
        weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        weights /= weights.sum(-1, keepdims=True)
        return np.einsum("htu,uhd->thd", weights, v).reshape(len(x), -1)

    def rotate(self, x):
        first, second = np.split(x, 2, -1)
        half = first.shape[-1]
        angles = np.arange(len(x))[:, None, None] / self.config["rope_theta"] ** (
            np.arange(half) / half
        )
        if scaling := self.config["rope_scaling"]:
            angles /= {"linear": scaling["factor"]}[scaling["rope_type"]]
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def gated(self, x, rank, at):
        if f"{at}{W13}.kernel" in rank:
            gate, up = np.split(_biased(x, rank, at + W13), 2, -1)
            gate, up = gate + _lora(x, rank, at + W1), up + _lora(x, rank, at + W3)
        else:
            gate, up = _biased(x, rank, at + W1), _biased(x, rank, at + W3)
        if self.kind == "gemma":
            return up * gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
        return up * gate / (1 + np.exp(-gate))

    def head(self, x, rank):
        x = self.norm(x, rank["global.final_layernorm.gamma"]) + rank["global.final_layernorm.beta"]
        rows = rank["global.lm_head"]
        if self.config.get("normalize_head"):
            rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return x @ rows.T


def assert_logits(engine, expected):
    np.testing.assert_allclose(engine.logits(), expected[0].numpy(), atol=2e-4)


# v0.2.0 does not serve Cohere, nor repeat several key/value heads. The files are still judged.
UNSERVED = ("rope_theta", "num_key_value_heads")
