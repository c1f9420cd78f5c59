"""Critics and reward models, whose config still names the language model that they began as."""

import re
from dataclasses import replace

from refold.catalog import family_of
from refold.layouts.common.hf_folder import restate_types
from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Checkpoint
from refold.model.job import Job
from refold.model.parts.heads import LABELS, label_names, spell_labels
from refold.spellings import heads

_CLASSES = "architectures"
_CAUSAL = re.compile(r"(\w+?)(ForCausalLM|LMHeadModel)")


def correct_class(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Return an `hf` checkpoint under the class that has its `score` in place of a language head.

    transformers' classifier of tokens has a bias there, and that of sequences has none.
    """
    stored, base = checkpoint.ranks[0], job.base.described if job.base else None
    score = stored.get("score.weight")
    if score is None or len(score.shape) != 2 or "lm_head.weight" in stored:
        return checkpoint
    config = checkpoint.config
    if config is None and base and base.origin.layout == HF and base.origin.config:
        config = restate_types(base.origin.config, None)
    classes = config and config.get(_CLASSES)
    causal = _CAUSAL.fullmatch(str(classes[0])) if isinstance(classes, list) and classes else None
    if not (config and causal) or "auto_map" in config or _CLASSES in job.options.set:
        return checkpoint
    ending = heads.TOKEN if "score.bias" in stored else heads.SEQUENCE
    family = family_of(config)
    known = family and heads.variant(family, ending)
    name = known.architecture if known else causal[1] + ending
    text = f"The config names {causal[0]}, and the weights are those of {name}, as it now says."
    job.notes.mended(_CLASSES, text)
    config = config | {_CLASSES: [name]}
    if not isinstance(named := config.get("id2label"), dict) or len(named) != score.rows:
        config = {key: value for key, value in config.items() if key != LABELS}
        config |= spell_labels(label_names({LABELS: score.rows}))
    return replace(checkpoint, config=config)
