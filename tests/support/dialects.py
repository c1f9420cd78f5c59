"""Each dialect's files, made from a stock model with torch alone, by the dialect's own formulas."""

import json
import re

from tests.support.models import config_of, save, tensors, torch

META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "lm_head": "output",
}
_PHI_NAMES = {"input_layernorm": "ln", "self_attn.dense": "mixer.out_proj"}


def renamed(state, replacements):
    for old, new in replacements.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def fused(state, name, groups=1):
    """q, k and v as one tensor: all of each for one group, and otherwise group by group."""
    state = dict(state)
    for q in [key for key in state if ".q_proj." in key]:
        parts = [state.pop(q.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        joined = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1)
        state[q.replace("self_attn.q_proj", name)] = joined.flatten(0, 1)
    return state


def interleaved(rows, size):
    """Channel j + c * size / 2 of each head goes to 2 * j + c."""
    order = [
        start + c * size // 2 + j
        for start in range(0, len(rows), size)
        for j in range(size // 2)
        for c in (0, 1)
    ]
    return rows[order]


def _read(source):
    config = config_of(source)
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope["rope_theta"], "torch_dtype": config.pop("dtype")}
    for key in ("attention_bias", "mlp_bias", "architectures"):
        config.pop(key, None)
    return tensors(source), config


def _meta_state(state, config):
    state = {
        name: interleaved(t, config["head_dim"]) if re.search(r"[qk]_proj", name) else t
        for name, t in state.items()
    }
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    return renamed(state, {**META_NAMES, "model.": ""})


def _params(config):
    return {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "vocab_size": config["vocab_size"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
    }


def meta(source, folder, ranks=1, embedding_axis=0, **params):
    state, config = _read(source)
    axes = {"tok_embeddings": embedding_axis, "wo": 1, "w2": 1}
    folder.mkdir()
    for rank in range(ranks):
        share = {
            name: t.chunk(ranks, axes.get(name.split(".")[-2], 0))[rank] if t.ndim == 2 else t
            for name, t in _meta_state(state, config).items()
        }
        torch.save(share, folder / f"consolidated.{rank:02d}.pth")
    size = config["intermediate_size"]
    sizes = {"multiple_of": size, "ffn_dim_multiplier": 0.5}
    (folder / "params.json").write_text(json.dumps(_params(config) | sizes | params))
    return folder


def mistral(source, folder, **params):
    state, config = _read(source)
    save(folder, _meta_state(state, config), name="consolidated.safetensors")
    own = {key: config.get(key) for key in ("head_dim", "sliding_window")}
    own["hidden_dim"] = config["intermediate_size"]
    (folder / "params.json").write_text(json.dumps(_params(config) | own | params))
    return folder


def yi(source, folder):
    state, config = _read(source)
    state = renamed(state, {"input_layernorm": "ln1", "post_attention_layernorm": "ln2"})
    return save(folder, state, config | {"model_type": "Yi", "architectures": ["YiForCausalLM"]})


def baichuan(source, folder):
    state, config = _read(source)
    config["model_max_length"] = config.pop("max_position_embeddings")
    for key in ("rope_theta", "num_key_value_heads", "head_dim"):
        del config[key]
    return save(folder, fused(state, "self_attn.W_pack"), config | {"model_type": "baichuan"})


def internlm(source, folder):
    state, config = _read(source)
    config["rotary"] = {"base": config.pop("rope_theta"), "type": "dynamic"}
    config["bias"] = any(name.endswith(".bias") for name in state)
    return save(folder, state, config | {"model_type": "internlm"})


def internlm2_names(state, groups):
    names = META_NAMES | {"model.embed_tokens": "model.tok_embeddings"}
    return renamed(fused(state, "attention.wqkv", groups), names)


def internlm2(source, folder):
    state, config = _read(source)
    state = internlm2_names(state, config["num_key_value_heads"])
    scaling = {"type": "dynamic", "factor": 2.0}
    return save(folder, state, config | {"model_type": "internlm2", "rope_scaling": scaling})


def old_phi_names(state):
    return renamed(fused(state, "mixer.Wqkv"), _PHI_NAMES)


def _old_phi(source, folder, model_type, rename):
    state, config = tensors(source), config_of(source)
    head = config["hidden_size"] // config["num_attention_heads"]
    old = {
        "model_type": model_type,
        "n_embd": config["hidden_size"],
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_head_kv": config["num_key_value_heads"],
        "n_inner": config["intermediate_size"],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": config["layer_norm_eps"],
        "activation_function": "gelu_new",
        "rotary_dim": int(head * config["rope_parameters"]["partial_rotary_factor"]),
        "vocab_size": config["vocab_size"],
    }
    return save(folder, rename(old_phi_names(state), old["n_layer"]), old)


def phi_msft(source, folder):
    names = {
        "lm_head": "lm_head.linear",
        "model.final_layernorm": "lm_head.ln",
        "model.embed_tokens": "transformer.embd.wte",
        "model.layers": "transformer.h",
    }
    return _old_phi(source, folder, "phi-msft", lambda state, layers: renamed(state, names))


def mixformer_names(state, layers):
    names = {f"model.layers.{i}.": f"layers.{i + 1}." for i in range(layers)}
    names["model.embed_tokens"] = "layers.0.wte"
    names["model.final_layernorm"] = f"layers.{layers + 1}.ln"
    names["lm_head"] = f"layers.{layers + 1}.linear"
    return renamed(state, names)


def mixformer(source, folder):
    return _old_phi(source, folder, "mixformer-sequential", mixformer_names)


def smoothquant(source, folder, ranks=1):
    """Each smoother is random, which tests more than one from activations would."""
    state, config = _read(source)
    state = {
        name: tensor.float() for name, tensor in fused(state, "attention.query_key_value").items()
    }
    state = renamed(
        state, {"post_attention_layernorm": "post_layernorm", "self_attn.o_proj": "attention.dense"}
    )
    state = renamed(state, {"gate_proj": "fc", "up_proj": "gate", "down_proj": "proj"})
    generator = torch.Generator().manual_seed(0)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}."
        for norm, bases in (
            ("input_layernorm", ["attention.query_key_value"]),
            ("post_layernorm", ["mlp.fc", "mlp.gate"]),
            (None, ["attention.dense"]),
            (None, ["mlp.proj"]),
        ):
            smoother = (
                torch.rand(state[f"{at}{bases[0]}.weight"].shape[1], generator=generator) + 0.5
            )
            if norm:
                state[f"{at}{norm}.weight"] /= smoother
            else:
                state[f"{at}{bases[0]}.smoother"] = smoother
                state[f"{at}{bases[0]}.scale_w_quant_orig"] = torch.tensor(1.0)
            for base in bases:
                weight = state.pop(f"{at}{base}.weight") * smoother
                scale = weight.abs().amax(1) / 127
                codes = (weight / scale[:, None]).round().to(torch.int8).T.contiguous()
                if codes.shape[1] == 3 * codes.shape[0]:
                    codes, scale = codes.unflatten(1, (3, -1)), scale.unflatten(0, (3, -1))
                state[f"{at}{base}.weight.int8.col"] = codes
                state[f"{at}{base}.scale_w_quant_orig.col"] = scale
                state[f"{at}{base}.scale_x_orig_quant"] = torch.tensor(1.0)
    folder.mkdir()
    torch.save(state, folder / "llama2.pt")
    settings = config | {"smoothquant": 0.5, "tensor_parallelism": ranks, "storage_type": "fp32"}
    lines = ["[llama]", *(f"{key} = {value}" for key, value in settings.items())]
    (folder / "smoothquant.ini").write_text("\n".join(lines))
    return folder
