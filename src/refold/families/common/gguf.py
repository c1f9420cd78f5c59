"""A family's spelling in `gguf`, and the tensor names that llama.cpp's architectures share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from refold.containers.documents import Document
from refold.model.mapping.config_map import ConfigKey, Facts
from refold.model.mapping.table import Table, interleaved, join, stack, stored
from refold.model.part import Formula
from refold.tensors.tensor import Tensors

BLOCK = "blk.{layer}."
IN_KEY = "[{layer}]{|}"  # ends the name of a role that is one number in a key's array

# Rotary pairs lie half a head apart, as in transformers.
USUAL_ROWS: Table = {
    "token_embd": "embed",
    "position_embd": "positions",
    "blk.{layer}.attn_norm": "attn_norm",
    "blk.{layer}.attn_q": "q",
    "blk.{layer}.attn_k": "k",
    "blk.{layer}.attn_v": "v",
    "blk.{layer}.attn_q_norm": "q_norm",
    "blk.{layer}.attn_k_norm": "k_norm",
    "blk.{layer}.attn_sinks": "sinks",
    "blk.{layer}.attn_q_a": "q_down",
    "blk.{layer}.attn_q_a_norm": "q_down_norm",
    "blk.{layer}.attn_q_b": "q_up",
    "blk.{layer}.attn_kv_a_mqa": join("kv_down k_rope"),
    "blk.{layer}.attn_kv_a_norm": "kv_down_norm",
    "blk.{layer}.attn_k_b": stored("k_up", "head | kv_rank | nope"),
    "blk.{layer}.attn_v_b": stored("v_up", "head | dim | kv_rank"),
    "blk.{layer}.attn_output": "o",
    "blk.{layer}.post_attention_norm": "attn_out_norm",
    "blk.{layer}.ffn_norm": "mlp_norm",
    "blk.{layer}.ffn_gate": "gate",
    "blk.{layer}.ffn_up": "up",
    "blk.{layer}.ffn_down": "down",
    "blk.{layer}.ffn_gate_inp": "router",
    "blk.{layer}.exp_probs_b.bias{|}": "selection_bias",
    "blk.{layer}.ffn_gate_exps": stack("expert_gate"),
    "blk.{layer}.ffn_up_exps": stack("expert_up"),
    "blk.{layer}.ffn_down_exps": stack("expert_down"),
    "blk.{layer}.ffn_gate_shexp": "shared_gate",
    "blk.{layer}.ffn_up_shexp": "shared_up",
    "blk.{layer}.ffn_down_shexp": "shared_down",
    "blk.{layer}.post_ffw_norm": "mlp_out_norm",
    "output_norm": "final_norm",
    "output": "head",
    "cls.output": "score",
}
PAIRS: Table = {"blk.{layer}.attn_q": interleaved("q"), "blk.{layer}.attn_k": interleaved("k")}
FUSED_QKV: Table = {"blk.{layer}.attn_qkv": join("q k v")}
FUSED_GATE_UP: Table = {"blk.{layer}.ffn_up": join("gate up")}
JOINED_EXPERTS: Table = {"blk.{layer}.ffn_gate_up_exps": stack(join("expert_gate expert_up"))}
# What a prediction layer has besides the tensors of any other. It is numbered after the last.
PREDICTION_ROWS: Table = {
    "blk.{layer}.nextn.embed_tokens": "next_embed",
    "blk.{layer}.nextn.enorm": "next_embed_norm",
    "blk.{layer}.nextn.hnorm": "next_hidden_norm",
    "blk.{layer}.nextn.eh_proj": "next_join",
    "blk.{layer}.nextn.shared_head_norm": "next_final_norm",
    "blk.{layer}.nextn.shared_head_head": "next_head",
}
MLP_NORM_AFTER_ATTENTION: Table = {"blk.{layer}.post_attention_norm": "mlp_norm"}


@dataclass(frozen=True)
class Limit:
    """A kind of model that an architecture gets wrong. `text` follows the architecture's name."""

    exceeded: Formula
    text: str
    refuses: bool = True  # otherwise it warns


HEADS_FILL_HIDDEN = Limit(
    lambda facts: facts["num_attention_heads"] * facts["head_dim"] != facts["hidden_size"],
    "needs heads that add up to the hidden size, and these do not",
)


@dataclass(frozen=True)
class Constant:
    """A tensor of a layer that llama.cpp demands and the model lacks. It has one value."""

    shape: Formula
    value: float | str  # or the fact that it states
    where: Formula = lambda _: True  # a test of the layer


@dataclass(frozen=True)
class Question:
    """How a language model that was trained as a reranker is asked, and how it answers."""

    title: str  # what its name holds
    answers: tuple[str, ...]  # the tokens that are its labels
    template: str


@dataclass(frozen=True)
class Ranking:
    """How an architecture runs a sequence classifier."""

    implied: Facts = field(default_factory=dict)
    limits: tuple[Limit, ...] = ()
    softmax: bool = False  # it returns the probabilities of the labels, and not their scores
    question: Question | None = None


@dataclass(frozen=True, eq=False)
class InGguf:
    name: str  # general.architecture
    rows: Table = field(default_factory=dict)  # where they differ from the usual ones
    keys: Mapping[str, ConfigKey | None] = field(default_factory=dict)  # None removes a usual one
    implied: Facts = field(default_factory=dict)  # facts that llama.cpp's code fixes, or formulas
    older: tuple[Table, ...] = ()  # rows of other files that llama.cpp wrote or loads
    lacks: str = ""  # optional roles that llama.cpp does not load
    biases: str = "q k v"  # roles whose bias llama.cpp loads, besides those that always have one
    head: Literal["optional", "required", "tied", "none"] = "optional"
    ranking: Ranking | None = None  # None if llama.cpp runs no classifier of this architecture
    dense_modules: bool = False  # whether it loads those of sentence-transformers
    rope_factors: tuple[str, ...] = ()  # the kinds of rope scaling that it takes as tensors
    yarn_betas: bool = False  # whether it reads them. Other architectures use the defaults
    rotates: float = 1.0  # the share of `rope.dimension_count` that its rope factors apply to
    limits: tuple[Limit, ...] = ()
    # Facts that llama.cpp gets wrong for real releases. A difference warns, and is kept.
    tolerated: tuple[str, ...] = ()
    pre_tokenizer: str | None = None  # the name that it prefers, of several for one definition
    # Whether a file with these keys is of this family. By default it goes by having experts.
    claims: Callable[[Document], bool] | None = None
    borrowed: bool = False  # llama.cpp runs it as the family that claims the file
    when: Formula | None = None  # of a family's several spellings, the models written in this one
    shown: Callable[[Tensors], Facts] | None = None  # facts that only the tensors show
    predicts: bool = False  # llama.cpp loads prediction layers. Otherwise they are only read
    # The multiplier of each role, where llama.cpp expects the config's to be in the weights.
    folded: Callable[[Facts], Mapping[str, float]] | None = None
    kept: tuple[str, ...] = ()  # facts that llama.cpp does not need, and that the way back does
    constants: Mapping[str, Constant] = field(default_factory=dict)
    # Tables that zeros fill to the size of the vocabulary, each with the fact that counts its rows.
    padded: Mapping[str, str] = field(default_factory=dict)

    def for_kin(self) -> "InGguf":
        """Return this spelling for another family that computes the same."""
        return replace(self, borrowed=True)
