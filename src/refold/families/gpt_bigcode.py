"""StarCoder and SantaCoder: GPT-2 with one key/value head, and matrices the usual way round."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.gguf import FUSED_QKV, InGguf
from refold.families.common.gguf_limits import ANY_GELU
from refold.families.common.hf import InHf, in_hf
from refold.families.gpt2 import GPT2
from refold.model.config import Config
from refold.model.mapping.config_map import ConfigKey
from refold.model.mapping.table import as_row, join

_ROWS = {name: replace(as_row(row), transposed=False) for name, row in in_hf(GPT2).rows.items()}
_ROWS["transformer.h.{layer}.attn.c_attn"] = join("q k v", per="group")
_GROUPS = ConfigKey("num_key_value_heads", int, 0, decode=lambda n, _: {"multi_query": n == 1})
_KEYS = {"attention.head_count_kv": _GROUPS}


def _derived(facts: Config) -> Config:
    return {
        "intermediate_size": facts["intermediate_size"] or 4 * facts["hidden_size"],
        "num_key_value_heads": 1 if facts["multi_query"] else facts["num_attention_heads"],
    }


GPT_BIGCODE = replace(
    GPT2,
    name="gpt_bigcode",
    architecture="GPTBigCodeForCausalLM",
    defaults=defaults(GPT2.defaults, without="scale_attn_by_inverse_layer_idx")
    | {"hidden_act": "gelu_pytorch_tanh", "multi_query": True},
    spellings=(
        InHf(_ROWS),
        InGguf("starcoder", FUSED_QKV, _KEYS, limits=(ANY_GELU,), kept=("hidden_act",)),
    ),
    derive=_derived,
)

FAMILIES = [GPT_BIGCODE]
