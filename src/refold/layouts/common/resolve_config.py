"""A model's config, from what its files state, `--base`, `--set` and, last, a guess."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.families import family_of
from refold.model.config import ABSENT, TIED, Config, lookup, updated, with_version_4_keys
from refold.model.facts import SPECIAL_TOKENS, differences, same_code
from refold.model.job import Job
from refold.model.model import Model
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.model.roles import Key
from refold.model.traits import Trait
from refold.tensors.notes import Notes
from refold.tensors.tensor import Shape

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
    if model.family:  # `--set hidden_size` must reach a config that says `n_embd`
        model = model.with_facts(**{k: config[k] for k in overrides if k in config})
    if assumed := [f"{key}={json.dumps(lookup(config, key))}" for key in sorted(guessed - {TIED})]:
        job.notes.add(
            "warning",
            f"The files do not state these, so refold inferred them: {', '.join(assumed)}. "
            "Correct any with --set KEY=VALUE or --base.",
        )
    _warn_of_strange_keys(model, unset, job)
    return model


def overridden_in_place(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Apply `--set` to a config of an unknown family, wherever that config states each key."""
    paths: Config = {}
    for key, value in overrides.items():
        head, _, rest = key.partition(".")
        rope = f"rope_parameters.{rest if head == 'rope_scaling' else key}"
        spellings = (f"{section}{name}" for section in ("", "text_config.") for name in (key, rope))
        stated = [path for path in spellings if lookup(config, path, ABSENT) is not ABSENT]
        if not stated and head == "rope_scaling":
            holders = ("rope_parameters", "text_config.rope_parameters", "text_config.rope_scaling")
            stated = [f"{h}.{rest}".rstrip(".") for h in holders if lookup(config, h) is not None]
        paths |= dict.fromkeys(stated or [key], value)
    return updated(config, paths)


def _warn_of_strange_keys(model: Model, unset: Config, job: Job) -> None:
    if family := model.family:
        known = {*unset, *family.known_facts, *family.synonyms, *_ALWAYS_SETTABLE}
        for key in job.fact_overrides:
            if key.partition(".")[0] not in known:
                job.notes.add("warning", f"--set {key}: a {family.name} config has no such key.")


def require_expressible(
    model: Model,
    stated: Config,
    guesses: Mapping[str, Any],
    layout: str,
    notes: Notes,
    excused: Collection[str] = (),
) -> None:
    """Refuse a target whose config, read back as `stated` and `guesses`, means another model."""
    require_same_model(model, describe(stated, Job(), guesses), layout, notes, excused)


def require_same_model(
    model: Model, back: Model, layout: str, notes: Notes, excused: Collection[str] = ()
) -> None:
    """Refuse unless `back` has the same parts. A fact that only one side has is a difference."""
    family, lost = model.known_family, []
    for key, value, implied in differences(model.maths, back.maths):
        if key in back.guessed:
            notes.add(
                "warning",
                f"The {layout} layout has no place for {key}. "
                f"Read it back with --set {key}={json.dumps(value)}.",
            )
        elif key.partition(".")[0] not in excused:
            lost.append(f"{key} is {json.dumps(value):.80} and would be {json.dumps(implied):.80}")
    if lost and not same_code(family, back.known_family):
        raise RefoldError(
            f"The {layout} layout cannot hold this model: it is a {family.name}, whose "
            f"{'; '.join(lost)}."
        )
    if lost:
        raise RefoldError(f"The {layout} layout cannot express this model: {'; '.join(lost)}.")
    ours, theirs = (_shapes(each) for each in (model, back))
    if extra := sorted(str(key) for key, shape in ours.items() if theirs.get(key) != shape):
        raise RefoldError(f"The {layout} layout has no place for {listed(extra, 3)}.")
    if lacking := sorted(map(str, theirs.keys() - ours.keys())):
        raise RefoldError(
            f"The {layout} layout needs {listed(lacking, 3)}, which this model lacks."
        )


def _shapes(model: Model) -> dict[Key, Shape]:
    """One expert stands for all, since the facts give their number."""
    keys = model.geometry.keys(without=Trait.PREDICTION | Trait.OPTIONAL | Trait.AUXILIARY)
    return {key: model.geometry.shape(key) for key in keys if not key.expert}
