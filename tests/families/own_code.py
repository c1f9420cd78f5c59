"""Tiny releases of the families that transformers has no class for, made without refold.

Each is a stock model that computes the same, under the release's names and keys. Its code is a file
that fails if anything runs it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.families import tiny
from tests.families.settings.dense import LLAMA_3
from tests.layouts.gguf import home_made
from tests.support import models
from tests.support.models import torch, transformers

CODE = {"modeling_own.py": "raise SystemExit\n", "configuration_own.py": "raise SystemExit\n"}
SIZES = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 600}
SIZES |= {"intermediate_size": 512, "num_hidden_layers": 3, "max_position_embeddings": 384}
SIZES |= {"rms_norm_eps": 3e-5, "hidden_act": "silu", "tie_word_embeddings": False}
SIZES |= {"rope_theta": 300.0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass
class Release:
    identity: tuple[str | None, str]  # its `model_type` and its class
    kin: str | None  # the stock `model_type` that it is made from
    stock: dict = field(default_factory=dict)  # that config, besides SIZES
    keys: dict = field(default_factory=dict)  # its own config, besides SIZES
    renamed: dict = field(default_factory=dict)  # its keys for those of SIZES; None for none
    names: Callable = lambda state: state  # its tensors, from the stock model's
    alter: Callable = lambda model: model  # where no stock class computes the same
    converter_class: str | None = None  # that of its kin, if llama.cpp's converter lacks its own

    def stock_model(self):
        config = transformers.AutoConfig.for_model(
            self.kin or "llama", pad_token_id=None, **copy.deepcopy(SIZES | self.stock)
        )
        torch.manual_seed(0)
        return tiny.randomized(self.alter(transformers.AutoModelForCausalLM.from_config(config)))

    def config(self):
        kind, name = self.identity
        own = {self.renamed.get(key, key): value for key, value in SIZES.items()}
        code = {"AutoConfig": "configuration_own.Config"}
        code |= {"AutoModelForCausalLM": f"modeling_own.{name}"}
        identity = {"architectures": [name], "auto_map": code, "torch_dtype": "bfloat16"}
        config = {key: value for key, value in own.items() if key} | self.keys | identity
        return config | ({"model_type": kind} if kind else {})

    def save(self, folder, model):
        state = self.names(model.state_dict())
        if self.stock.get("tie_word_embeddings"):
            del state["lm_head.weight"]
        models.save(
            folder, {name: t.clone().contiguous() for name, t in state.items()}, self.config()
        )
        home_made.save_bpe(folder)
        for name, text in CODE.items():
            (folder / name).write_text(text)
        return folder


def replaced(state, changes):
    for old, new in changes.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def _fused(state, fused):
    state = dict(state)
    for name in [name for name in state if "self_attn.q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        state[name.replace("self_attn.q_proj", fused)] = torch.cat(parts)
    return state


def _exaone_names(state):
    changes = {"model.embed_tokens": "transformer.wte", "model.layers": "transformer.h"}
    changes |= {"model.norm": "transformer.ln_f", "self_attn": "attn.attention"}
    changes |= {"input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"}
    changes |= {"o_proj": "out_proj", "gate_proj": "c_fc_0", "up_proj": "c_fc_1"}
    return replaced(state, changes | {"down_proj": "c_proj"})


def _chatglm_names(state):
    changes = {"model.embed_tokens": "transformer.embedding.word_embeddings"}
    changes |= {"model.layers": "transformer.encoder.layers", "lm_head": "transformer.output_layer"}
    changes |= {"model.norm": "transformer.encoder.final_layernorm"}
    changes |= {"self_attn.o_proj": "self_attention.dense"}
    changes |= {"gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h"}
    state = replaced(_fused(state, "self_attention.query_key_value"), changes)
    return state | {"transformer.rotary_pos_emb.inv_freq": torch.ones(8, dtype=torch.bfloat16)}


def _qwen_names(state):
    changes = {"model.embed_tokens": "transformer.wte", "model.layers": "transformer.h"}
    changes |= {"model.norm": "transformer.ln_f", "self_attn.o_proj": "attn.c_proj"}
    changes |= {"input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"}
    changes |= {"gate_proj": "w2", "up_proj": "w1", "down_proj": "c_proj"}
    return replaced(_fused(state, "attn.c_attn"), changes)


def _with_layer(state, source, prefix, norms, join):
    """Add an MTP layer, whose block has the tensors of the layer `source` with other values."""
    block = {prefix + n.removeprefix(source): t * 1.5 for n, t in state.items() if source in n}
    vector, matrix = state["model.norm.weight"], state["lm_head.weight"]
    block |= {f"{prefix}{name}.weight": vector * (2 + n) for n, name in enumerate(norms.split())}
    return state | block | {f"{prefix}{join}.weight": matrix[:512].T}


def _mimo_names(state):
    norms = "token_layernorm hidden_layernorm final_layernorm"
    return _with_layer(state, "model.layers.1.", "model.mtp_layers.0.", norms, "input_proj")


def _ling_names(state):
    changes = {"block_sparse_moe.router": "mlp.gate", "block_sparse_moe": "mlp"}
    changes |= {"shared_mlp.output_linear": "mlp.shared_experts.down_proj"}
    changes |= {"embed_tokens": "word_embeddings", "self_attn.o_proj": "attention.dense"}
    changes |= {"self_attn.q_norm": "attention.query_layernorm"}
    changes |= {"self_attn.k_norm": "attention.key_layernorm"}
    changes |= {"e_score_correction_bias": "expert_bias"}
    result = {}
    for name, tensor in replaced(_fused(state, "attention.query_key_value"), changes).items():
        layer, _, last = name.partition("mlp.experts.")
        if "shared_mlp.input_linear" in name:
            for role, half in zip(("gate", "up"), tensor.chunk(2), strict=True):
                result[
                    name.replace("shared_mlp.input_linear", f"mlp.shared_experts.{role}_proj")
                ] = half
        elif last:
            roles = last.split("_")[:-1]
            for number, expert in enumerate(tensor):
                for role, part in zip(roles, expert.chunk(len(roles)), strict=True):
                    result[f"{layer}mlp.experts.{number}.{role}_proj.weight"] = part
        else:
            result[name] = tensor
    return result


def _ling_2_names(state):
    norms = "enorm hnorm final_layernorm"
    return _with_layer(_ling_names(state), "model.layers.1.", "model.layers.3.", norms, "eh_proj")


class _Replacement(torch.nn.Module):
    """In place of a sublayer: one matrix under this name, or nothing."""

    def __init__(self, name, in_attention):
        super().__init__()
        self.in_attention = in_attention
        if name:
            self.add_module(name, torch.nn.Linear(256, 256, bias=False))

    def forward(self, hidden_states, **_):
        result = sum((each(hidden_states) for each in self.children()), 0 * hidden_states)
        return (result, None) if self.in_attention else result


def blocks(*layers):
    """Nemotron-NAS's config of layers. Each has its heads in a group, and its MLP's multiplier."""

    def sublayer(key, value):
        kinds = {"no_op": value is None, "replace_with_linear": value == "linear", "sparsify": None}
        return {key: None if value == "linear" else value} | kinds

    return [
        {"attention": sublayer("n_heads_in_group", group), "ffn": sublayer("ffn_mult", multiplier)}
        for group, multiplier in layers
    ]


def searched(*layers):
    """Return a Nemotron-NAS release. No stock class has these layers, so a Llama gets them."""
    llama = transformers.models.llama.modeling_llama
    sizes = {1.3125: 256, 2.625: 512, 5.25: 1024}

    def alter(model):
        for number, (layer, (group, size)) in enumerate(
            zip(model.model.layers, layers, strict=True)
        ):
            config = copy.copy(model.config)
            config.num_key_value_heads = 8 // group if isinstance(group, int) else None
            config.intermediate_size = sizes.get(size, 0)
            layer.self_attn = (
                llama.LlamaAttention(config, number)
                if config.num_key_value_heads
                else _Replacement(group and "linear_attn", True)
            )
            layer.mlp = (
                llama.LlamaMLP(config)
                if size in sizes
                else _Replacement(size and "linear_mlp", False)
            )
            for norm, kept in (("input_layernorm", group), ("post_attention_layernorm", size)):
                setattr(layer, norm, getattr(layer, norm) if kept else torch.nn.Identity())
        return model

    own = {"num_hidden_layers": len(layers), **_SCALED}
    return Release(
        ("nemotron-nas", "DeciLMForCausalLM"),
        None,
        stock=own | {"use_cache": False},
        keys=own
        | {
            "block_configs": blocks(*layers),
            "intermediate_size": None,
            "num_key_value_heads": None,
        },
        alter=alter,
    )


_SCALING = {key: value for key, value in LLAMA_3.items() if key != "rope_theta"}
_SCALED = {"rope_theta": 1e6, "rope_scaling": _SCALING | {"original_max_position_embeddings": 8192}}
_DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 6.0}, "head_dim": 32}
_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 96, "norm_topk_prob": True}
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
_GROUPS |= {"use_qk_norm": True, "partial_rotary_factor": 0.5, "head_dim": 32, **_EXPERTS}
_LING = {"num_experts": 12, "use_bias": False, "use_qkv_bias": False, "rope_scaling": None}

RELEASES = {
    "exaone": Release(
        ("exaone", "ExaoneForCausalLM"),
        "llama",
        stock=_SCALED,
        keys=_SCALED | {"head_dim": 32},
        renamed={
            "num_hidden_layers": "num_layers",
            "rms_norm_eps": "layer_norm_epsilon",
            "hidden_act": "activation_function",
        },
        names=_exaone_names,
    ),
    "internlm3": Release(
        ("internlm3", "InternLM3ForCausalLM"),
        "llama",
        stock=_DYNAMIC,
        keys=_DYNAMIC | {"bias": False, "qkv_bias": False},
    ),
    "mimo": Release(
        ("mimo", "MiMoForCausalLM"),
        "qwen2",
        keys={"num_nextn_predict_layers": 1, "use_sliding_window": False, "attention_bias": True},
        names=_mimo_names,
        converter_class="Qwen2ForCausalLM",
    ),
    "minicpm": Release(
        (None, "MiniCPMForCausalLM"),  # its first releases state no `model_type`, and no tie
        "granite",
        stock={"embedding_multiplier": 12.0, "residual_multiplier": 1.4 / 3**0.5}
        | {"logits_scaling": 4.0, "attention_multiplier": 32**-0.5, **_TIED},
        keys={"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 64},
        renamed={"tie_word_embeddings": None},
    ),
    "chatglm": Release(
        ("chatglm", "ChatGLMForConditionalGeneration"),
        "glm",
        stock={"head_dim": 32, "rope_theta": 500.0},
        keys={"architectures": ["ChatGLMModel"], "kv_channels": 32, "rope_ratio": 0.05}
        | {"add_qkv_bias": True, "add_bias_linear": False, "multi_query_attention": True}
        | {"rmsnorm": True, "original_rope": True, "apply_query_key_layer_scaling": True},
        renamed={
            "num_hidden_layers": "num_layers",
            "vocab_size": "padded_vocab_size",
            "intermediate_size": "ffn_hidden_size",
            "num_key_value_heads": "multi_query_group_num",
            "max_position_embeddings": "seq_length",
            "rms_norm_eps": "layernorm_epsilon",
            "hidden_act": None,
            "rope_theta": None,
        },
        names=_chatglm_names,
    ),
    "qwen": Release(
        ("qwen", "QWenLMHeadModel"),
        "qwen2",
        stock={"num_key_value_heads": 8, "rope_theta": 10000.0},
        keys={"intermediate_size": 1024, "kv_channels": 32, "rotary_emb_base": 10000}
        | {"use_dynamic_ntk": False, "use_logn_attn": False, "no_bias": True, "rotary_pct": 1.0},
        renamed={
            "rms_norm_eps": "layer_norm_epsilon",
            **dict.fromkeys(("num_key_value_heads", "hidden_act", "rope_theta")),
        },
        names=_qwen_names,
    ),
    "bailing_moe": Release(
        ("bailing_moe", "BailingMoeForCausalLM"),
        "granitemoeshared",
        stock={"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 96}
        | {"shared_intermediate_size": 192, "attention_multiplier": 32**-0.5},
        keys={"num_shared_experts": 2, "first_k_dense_replace": 0, "norm_head": False}
        | {"norm_softmax": False, **_LING, **_EXPERTS},
        names=_ling_names,
    ),
    "bailing_moe_v2": Release(
        ("bailing_moe", "BailingMoeV2ForCausalLM"),
        "glm4_moe",
        stock={"n_routed_experts": 12, "n_shared_experts": 1, **_GROUPS},
        keys={"num_shared_experts": 1, "moe_shared_expert_intermediate_size": 96}
        | {"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "use_rmsnorm": True}
        | {"router_dtype": "fp32", "num_nextn_predict_layers": 1, **_LING, **_GROUPS},
        names=_ling_2_names,
    ),
    "nemotron-nas": searched(
        (4, 2.625), (None, 1.3125), (None, None), ("linear", 5.25), (2, 2.625)
    ),
}
