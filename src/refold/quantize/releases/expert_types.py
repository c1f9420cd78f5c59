"""Forms of experts that hold a quantized type, such as GPT-OSS's MXFP4."""

from collections.abc import Sequence
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.shards import find_weights, read_weights
from refold.model.config import Config, lookup
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.options import Options
from refold.quantize.releases import mxfp4_pairs
from refold.quantize.releases.quant_names import LIKE_BASE
from refold.quantize.releases.scheme import KEY, settings_in
from refold.spellings.hf import expert_forms
from refold.storage.folder import Source
from refold.tensors.tensor import Tensors

QUANTS = (_MXFP4 := "mxfp4",)
_SETTINGS = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": _MXFP4,
}


def _has_form(model: Model) -> bool:
    return model.family is not None and _MXFP4 in expert_forms(model.family)


def _is_stated(model: Model) -> bool:
    return bool(lookup(model.config, f"{KEY}.quant_method") == _MXFP4)


def pack_experts(stored: Tensors, model: Model) -> tuple[Tensors, Model]:
    """Return the tensors with such experts packed, and the model with no scheme left to read."""
    if not _has_form(model):
        return stored, model
    rest = replace(model, config=model.config | {KEY: None}) if _is_stated(model) else model
    return mxfp4_pairs.join_pairs(stored), rest


def with_type_of_base(model: Model, job: Job) -> Job:
    """Return the job with `--quant base` spelled out, if the release has such experts.

    If the release has another type, and its experts are fused, the job's are fused too.
    """
    if job.options.quant != LIKE_BASE:
        return job
    base = job.base.described if job.base else None
    release = base if base and settings_in(base.config) else model
    if _is_stated(release):
        return replace(job, options=replace(job.options, quant=_MXFP4))
    can_fuse = model.family and "fused" in expert_forms(model.family) and not job.options.experts
    if can_fuse and job.base and release is base and _has_fused_experts(job.base.source):
        return replace(job, options=replace(job.options, experts="fused"))
    return job


def _has_fused_experts(source: Source) -> bool:
    stored = source.once(read_weights).tensors if source.once(find_weights) else {}
    return any(".experts.down_proj" in name for name in stored)


def form_for(model: Model, options: Options) -> str | None:
    """Return such a form if `--quant` asks for it, or if the experts may keep its type."""
    if options.quant == _MXFP4:
        if not _has_form(model) or options.experts == "split":
            raise RefoldError("In the hf layout, --quant mxfp4 is for GPT-OSS with fused experts.")
        return _MXFP4
    if options.quant and _has_form(model):
        raise RefoldError(
            f"transformers has no {options.quant.upper()} form of GPT-OSS's experts. "
            "Use --quant mxfp4."
        )
    as_stored = not (options.dtype or options.experts == "split")
    return (
        _MXFP4 if as_stored and _has_form(model) and mxfp4_pairs.experts_are_mxfp4(model) else None
    )


def encode_experts(
    entries: Sequence[Entry], model: Model, job: Job
) -> tuple[Tensors, Tensors, Config]:
    """Return the stored tensors, the same before packing, and their `quantization_config`."""
    typed = mxfp4_pairs.with_mxfp4_experts(entries, model, job, "hf")
    return (
        mxfp4_pairs.split_pairs(typed),
        typed,
        model.config[KEY] if _is_stated(model) else _SETTINGS,
    )
