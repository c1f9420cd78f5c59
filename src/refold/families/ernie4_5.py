"""ERNIE 4.5: a Llama whose rotary pairs lie side by side in transformers too."""

from refold.families.cohere import HF_PAIRS
from refold.families.common.defaults import defaults
from refold.families.common.gguf import PAIRS, InGguf
from refold.families.common.hf import InHf
from refold.families.llama import TOWER
from refold.model.family import Family

ERNIE4_5 = Family(
    "ernie4_5",
    "Ernie4_5ForCausalLM",
    TOWER,
    defaults(vocab=103424, hidden=1024, ff=3072, layers=18, heads=16, kv_heads=2, head_dim=128)
    | defaults({}, context=131072, rms_norm_eps=1e-5, rope_theta=500000.0, tied=True),
    (InHf(HF_PAIRS), InGguf("ernie4_5", PAIRS)),
    biases={"q k v o gate up down": "use_bias"},
)

FAMILIES = [ERNIE4_5]
