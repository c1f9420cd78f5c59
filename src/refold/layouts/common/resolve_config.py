"""A model's config, from what its files state, `--base`, `--set` and, last, a guess."""

import json
from collections.abc import Mapping
from typing import Any

from refold.catalog import family_of
from refold.model.config import ABSENT, TIED, Config, lookup, with_changes, with_version_4_keys
from refold.model.facts import SPECIAL_TOKENS
from refold.model.job import Job
from refold.model.mapping.config_map import Unsure
from refold.model.model import Model
from refold.model.parts.decoder import NORMALIZED_HEAD
from refold.tensors.notes import Notes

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
    """Return a model without tensors.

    `stated` and `guesses` have transformers' keys, and those of `guesses` may be dotted. A guess of
    `tie_word_embeddings` is settled later, from the tensors. A `complete` config takes nothing from
    the base, because there an absent key means the default.
    """
    base = job.base.described if job.base and not complete else None
    offered = {} if base is None else base.config
    synonyms = base.family.synonyms if base and base.family else {}
    # The base's own name for a fact would win over what the files state.
    left_out = {*_OF_THE_BASE_ALONE, *(key for key, fact in synonyms.items() if fact in stated)}
    config = {k: v for k, v in offered.items() if k not in left_out}
    config |= with_version_4_keys(stated)
    known = {**base.family.defaults, **offered} if base and base.family else offered
    overrides, guessed, unsure = job.fact_overrides, set(), {}
    for key, guess in (guesses or {}).items():
        value = guess.value if isinstance(guess, Unsure) else guess
        if lookup(stated, key, ABSENT) is not ABSENT:
            continue
        supplied = lookup(known, key, ABSENT)
        config = with_changes(config, {key: value if supplied is ABSENT else supplied})
        if supplied is ABSENT and not {key, key.partition(".")[0]} & overrides.keys():
            guessed.add(key)
            if isinstance(guess, Unsure):
                unsure[key] = guess
    unset = config
    config = with_version_4_keys(with_changes(config, overrides))
    model = Model(family_of(config), config, frozenset(guessed))
    if model.family:  # `--set hidden_size` must reach a config that says `n_embd`
        model = model.with_facts(**{k: config[k] for k in overrides if k in config})
    inferred = {key: lookup(config, key) for key in sorted(guessed - {TIED})}
    _report_guesses(inferred, unsure, job.notes)
    _warn_of_strange_keys(model, unset, job)
    return model


def _report_guesses(guessed: Config, unsure: Mapping[str, Unsure], notes: Notes) -> None:
    values = ", ".join(f"{key}={json.dumps(value)}" for key, value in guessed.items())
    text = (
        f"The files do not state these, so refold inferred them: {values}. "
        "Correct any with --set KEY=VALUE or --base."
    )
    if guessed:
        notes.add("warning", text)
    for key, guess in unsure.items():
        if guess.is_likely:
            notes.caveat(key, text)
        else:
            cause = f"The files do not state {key}, and nothing else shows it."
            notes.refuse(key, f"{cause} Give it with --set {key}=VALUE or --base.")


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
    return with_changes(config, paths)


def _warn_of_strange_keys(model: Model, unset: Config, job: Job) -> None:
    if family := model.family:
        known = {*unset, *family.known_facts, *family.synonyms, *_ALWAYS_SETTABLE}
        for key in job.fact_overrides:
            if key.partition(".")[0] not in known:
                job.notes.add("warning", f"--set {key}: a {family.name} config has no such key.")


def describe_stated(stated: Config, guesses: Mapping[str, Any] | None = None) -> Model:
    """Return the model of a config alone, as a reader with no flags would have it."""
    return describe(stated, Job(), guesses)
