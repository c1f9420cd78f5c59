"""A model's config, from what its files state, `--base`, `--set` and, last, a guess."""

import json
from collections.abc import Mapping
from typing import Any

from refold.errors import RefoldError, listed
from refold.families import family_of
from refold.job import Job
from refold.model.config import ABSENT, TIED, Config, lookup, updated, with_version_4_keys
from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.model import Model
from refold.model.roles import HEAD

NORMALIZED_HEAD = "normalize_head"  # Baichuan 2 divides each row of its head by its length
_OF_THE_BASE_ALONE = ("architectures", "auto_map", "quantization_config", "torch_dtype")
_ALWAYS_SETTABLE = {
    "model_type",
    "quantization_config",
    "head_dim",
    "num_key_value_heads",
    NORMALIZED_HEAD,
    *SPECIAL_TOKENS,
}


def describe(
    stated: Config, job: Job, guesses: Mapping[str, Any] | None = None, *, complete: bool = False
) -> Model:
    """A model without tensors.

    `stated` and `guesses` have transformers' keys, and those of `guesses` may be dotted. A guess of
    `tie_word_embeddings` is settled later, from the tensors. A `complete` config takes nothing from
    the base, because there an absent key means the default.
    """
    base = job.base.described if job.base and not complete else None
    offered = {} if base is None else base.config
    config = {k: v for k, v in offered.items() if k not in _OF_THE_BASE_ALONE}
    config |= with_version_4_keys(stated)
    known = {**base.family.defaults, **offered} if base and base.family else offered
    overrides, guessed = job.fact_overrides, set()
    for key, value in (guesses or {}).items():
        if lookup(stated, key, ABSENT) is not ABSENT:
            continue
        supplied = lookup(known, key, ABSENT)
        config = updated(config, {key: value if supplied is ABSENT else supplied})
        if supplied is ABSENT and not {key, key.partition(".")[0]} & overrides.keys():
            guessed.add(key)
    unset = config
    config = with_version_4_keys(updated(config, overrides))
    model = Model(family_of(config), config, frozenset(guessed))
    if assumed := [f"{key}={json.dumps(lookup(config, key))}" for key in sorted(guessed - {TIED})]:
        job.notes.add(
            "warning",
            f"The files do not state these, so refold inferred them: {', '.join(assumed)}. "
            "Correct any with --set KEY=VALUE or --base.",
        )
    _warn_of_strange_keys(model, unset, job)
    return model


def _warn_of_strange_keys(model: Model, unset: Config, job: Job) -> None:
    if family := model.family:
        switches = (*family.biases.values(), *family.optional.values())
        known = {*unset, *family.defaults, *family.aliases, *switches, *_ALWAYS_SETTABLE}
        for key in job.fact_overrides:
            if key.partition(".")[0] not in known:
                job.notes.add("warning", f"--set {key}: a {family.name} config has no such key.")


def require_expressible(
    model: Model, stated: Config, guesses: Mapping[str, Any], layout: str, job: Job
) -> None:
    """Refuse a target whose config, read back as `stated` and `guesses`, means another model."""
    back, family = describe(stated, Job(), guesses), model.known_family
    if back.known_family.block != family.block:
        raise RefoldError(f"The {layout} layout cannot hold this model: it is a {family.name}.")
    ours, theirs = (
        m.maths | {NORMALIZED_HEAD: bool(m.config.get(NORMALIZED_HEAD))} for m in (model, back)
    )
    lost = []
    for key, value, implied in differences(ours, theirs):
        if key in back.guessed:
            job.notes.add(
                "warning",
                f"The {layout} layout has no place for {key}. "
                f"Read it back with --set {key}={json.dumps(value)}.",
            )
        else:
            lost.append(f"{key} is {json.dumps(value):.80} and would be {json.dumps(implied):.80}")
    if lost:
        raise RefoldError(f"The {layout} layout cannot express this model: {'; '.join(lost)}.")
    keys, implied_keys = ({*m.implied_keys(), HEAD} for m in (model, back))
    if extra := sorted(map(str, keys - implied_keys)):
        raise RefoldError(f"The {layout} layout has no place for {listed(extra, 3)}.")
    if lacking := sorted(map(str, implied_keys - keys)):
        raise RefoldError(
            f"The {layout} layout needs {listed(lacking, 3)}, which this model lacks."
        )
