"""A family's spelling in `rtp-llm`: the class that serves it, and the config keys that it reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.model.config import rope_type
from refold.model.mapping.config_map import Facts, Keys, written
from refold.model.mapping.table import Table
from refold.model.part import Formula
from refold.model.parts.positions import WINDOW

_ORIGINAL = "original_max_position_embeddings"
_ROPE_KEYS = {
    "linear": (),
    "yarn": ("beta_fast", "beta_slow"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}


def _rope_scaling(facts: Facts) -> Document | None:
    """Return the keys that the engine reads. If any other matters, the model is refused later."""
    scaling = facts["rope_scaling"]
    kind = rope_type(scaling)
    if kind not in _ROPE_KEYS:
        return None
    if kind == "yarn" and _ORIGINAL not in scaling:
        raise RefoldError(
            f"RTP-LLM needs a length for yarn. Give --set rope_scaling.{_ORIGINAL}=N."
        )
    keys = ("factor", _ORIGINAL, *_ROPE_KEYS[kind])
    return {"rope_type": kind} | {key: scaling[key] for key in keys if key in scaling}


SCALED: Keys = {"rope_scaling": written(_rope_scaling)}
UNSCALED: Keys = {"rope_scaling": written(lambda _: None)}  # for a class that reads no scaling


@dataclass(frozen=True, eq=False)
class InRtpLlm:
    model_type: str  # the engine's MODEL_TYPE
    family: str | None = None  # whose config it gets, if not its own
    dialect: str | None = None  # the same
    when: Formula | None = None  # a family's first spelling that applies is the one that is written
    rows: Table = field(default_factory=dict)  # where they differ from the usual ones
    keys: Keys = field(default_factory=lambda: SCALED)
    also_read: Collection[str] = ()  # model types of configs that the same class loads
    warnings: Mapping[str, Formula] = field(default_factory=dict)  # each with its test of the facts


def has_window(facts: Facts) -> bool:
    return bool(WINDOW.maths(dict(facts))["sliding_window"])
