"""model_config.yaml: the base model's facts in NeMo's keys, and the `peft` section."""

from collections.abc import Collection

from refold.basics.errors import RefoldError
from refold.catalog import family_of
from refold.containers.documents import Document
from refold.layouts.common.rank_files import Grid
from refold.layouts.nemo.archive import PP, TP, TUNING, VIRTUAL
from refold.layouts.nemo.model_keys import OTHER_KEYS, SIZES, assumed_family
from refold.model.adapter import Update
from refold.model.config import Config, lookup, with_changes
from refold.model.job import Job
from refold.model.model import Model

_GATED_ACTIVATIONS = {"silu": "fast-swiglu", "swish": "fast-swiglu", "relu": "fast-reglu"}
_MODEL_CLASS = "nemo.collections.nlp.models.language_modeling.megatron_gpt_sft_model"


def require_plain_lora(config: Document, where: str) -> None:
    scheme = lookup(config, "peft.peft_scheme") or "lora"
    if not {part.strip() for part in str(scheme).split(",")} <= {"lora", "qlora"}:
        raise RefoldError(f"{where}: the method {scheme!r:.60} is not LoRA, which refold reads.")
    if lookup(config, f"{TUNING}.weight_tying") and (
        strategy := lookup(config, f"{TUNING}.position_embedding_strategy")
    ):
        raise RefoldError(
            f"{where}: with position_embedding_strategy={strategy!r:.40}, the adapter is not a "
            "plain update of weights."
        )
    if config.get("megatron_legacy"):
        raise RefoldError(f"{where}: megatron_legacy orders attention in a way that refold lacks.")


def stated_facts(config: Document, where: str, fact_overrides: Config) -> Config:
    """Return the config's facts, with NeMo's defaults and then `--set`."""
    return SIZES.read(config | SIZES.values(fact_overrides), where)


def base_of(config: Document, facts: Config, gated: bool, where: str, job: Job) -> Model:
    """Return `--base` if it is the model that the archive describes, or a Llama of its sizes."""
    base = job.base.described if job.base else None
    if base and base.family:
        for key, row in SIZES.rows.items():
            fact = str(row.fact)
            if facts[fact] != base.facts[fact] and not (base.family.sparse and "ffn" in key):
                raise RefoldError(
                    f"{where}: was trained on a model whose {key} is {facts[fact]}, but the "
                    f"base's is {base.facts[fact]}."
                )
        return base
    config = with_changes(facts | OTHER_KEYS.read(config, where), job.fact_overrides)
    if family := family_of(config):
        return Model(family, config)
    names = "Llama's names" if gated else "Llama's names, with up_proj and no gate_proj"
    job.notes.caveat(
        "model_type",
        f"A NeMo archive names no HF family, so its modules got {names}. "
        "For another family that refold knows, give --base.",
    )
    return Model(assumed_family(gated=gated), config)


def fresh_config(base: Model) -> Document:
    facts, activation = base.facts, base.facts["hidden_act"]
    gated = base.geometry.has("gate") or base.geometry.has("expert_gate")
    return {
        "target": f"{_MODEL_CLASS}.MegatronGPTSFTModel",
        **SIZES.values(facts),
        "activation": _GATED_ACTIVATIONS.get(activation, "fast-geglu") if gated else "gelu",
        "rotary_interleaved": False,
    }


def with_adapter(
    config: Document,
    grid: Grid,
    update: Update,
    variant: str,
    targets: Collection[str],
    layers: list[int] | None,
) -> Document:
    """Return the config with the adapter's section. `update` has the rank and alpha of all."""
    tuning = {
        "variant": variant,
        "target_modules": list(targets),
        "adapter_dim": update.rank,
        "alpha": update.alpha,
        "weight_tying": False,  # every layer's factors are written, and NeMo has no default
        "layer_selection": layers and [layer + 1 for layer in layers],
    }
    defaults = {"adapter_dropout": 0.0, "column_init_method": "xavier", "row_init_method": "zero"}
    changes = {f"{TUNING}.{k}": lookup(config, f"{TUNING}.{k}", v) for k, v in defaults.items()}
    changes |= {f"{TUNING}.{key}": value for key, value in tuning.items()}
    scheme = lookup(config, "peft.peft_scheme") or "lora"
    sizes = {TP: grid.tp, PP: grid.pp, VIRTUAL: None}
    return with_changes(config, {**sizes, "peft.peft_scheme": scheme, **changes})
