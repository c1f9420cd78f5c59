"""What may follow a model's last norm in place of its language head."""

from refold.model.config import TIED, Config
from refold.model.part import Part, Parts, roles
from refold.model.parts.norms import norm
from refold.model.roles import Key
from refold.model.traits import Trait

LABELS, SCORE = "num_labels", Key("score")
KIND = "head"  # the key under which a model's maths say what its scores mean
_HIDDEN = {"hidden": "hidden_size", "channel": "hidden_size"}
_UNUSED = Trait.OPTIONAL | Trait.AUXILIARY

# Every model without a language head has this, since nothing is left to tie.
UNTIED = Part(derive=lambda _: {TIED: False}, restated=(TIED,))


def label_names(facts: Config) -> list[str]:
    names = {str(number): name for number, name in (facts.get("id2label") or {}).items()}
    return [str(names.get(str(number), f"LABEL_{number}")) for number in range(facts[LABELS])]


def spell_labels(names: list[str]) -> Config:
    """Return the keys with which a config states these labels."""
    return {
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
    }


def scores(kind: str) -> Part:
    """Return the role `score`, with one row for each label. `kind` says what it scores."""
    return Part(
        roles(Trait.HEAD, score="label | hidden"),
        {"label": LABELS, "hidden": "hidden_size"},
        code={KIND: kind},
        derive=lambda f: {LABELS: f.get(LABELS) or len(f.get("id2label") or ()) or 2},
        restated=("id2label", "label2id"),
    )


def square(role: str, *, used: bool = True) -> Part:
    """Return a matrix of a head, from the hidden channels to as many.

    An unused one may be absent.
    """
    traits = Trait.HEAD if used else Trait.HEAD | _UNUSED
    return Part(roles(traits, **{role: "channel | hidden"}), _HIDDEN)


SEQUENCE_SCORES, TOKEN_SCORES = scores("sequence classifier"), scores("token classifier")
ANSWER_SCORES = scores("span finder")
POOLER, SPARE_POOLER = square("pooler"), square("pooler", used=False)
HEAD_NORM = norm("head_norm", Trait.HEAD)
HEAD_TRANSFORM: Parts = (square("head_dense"), HEAD_NORM)
# Older checkpoints of masked language models hold these too.
PRETRAINING_LEFTOVERS = Part(
    roles(Trait.HEAD | _UNUSED, head_bias_copy="vocab", next_sentence="answer | hidden"),
    {"vocab": "vocab_size", "answer": 2, "hidden": "hidden_size"},
)
