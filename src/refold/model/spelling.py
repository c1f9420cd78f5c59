"""How one layout stores a family, and what the layout's engine makes of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from refold.model.assumptions import Assumptions
from refold.model.config import Config, Facts
from refold.model.keys import Keys
from refold.model.part import Formula
from refold.model.recoding import Recoding
from refold.model.rows import Table

Prefixes = tuple[tuple[str, str], ...]  # (start of a plain name, what a wrapper makes of it)


@dataclass(frozen=True)
class Constant:
    """A stored tensor that holds no role, since the config or another tensor determines it."""

    # Its one value, the fact that states that value, or a formula for a list of ints. In an mmproj
    # file, a formula for rows of floats.
    value: float | str | Formula = 0.0
    shape: Formula | None = None
    where: Formula = lambda _: True  # a test of the layer
    token: str | tuple[str, ...] | None = None  # in place of a value: it repeats their embeddings


@dataclass(frozen=True)
class Fold:
    """A tensor of an mmproj file that is computed from roles, which the file holds too."""

    formula: Callable[..., Any]  # of their values
    roles: str  # each as `role` or `role.bias`, with spaces between
    shape: Formula | None = None  # if not that of each role


@dataclass(frozen=True)
class Question:
    """How a language model that was trained as a reranker is asked, and how it answers."""

    title: str  # what its name holds
    answers: tuple[str, ...]  # the tokens that are its labels
    template: str


@dataclass(frozen=True)
class Classifier:
    """How an engine runs a family with a sequence classifier in place of its language head."""

    assumes: Assumptions = field(default_factory=dict)
    softmax: bool = False  # it returns the probabilities of the labels, and not their scores
    question: Question | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Spelling:
    name: str = ""  # what the layout calls the family, if not its `model_type`
    engine: str = ""  # the engine's file for it, which is what `assumes` and the rest describe

    # Tensors.
    rows: Table  # the whole table. A shared table's rows for roles that the family lacks are idle
    # Rows that a job chooses among, such as the forms of experts. The first is the release's.
    forms: Mapping[str, Table] = field(default_factory=dict)
    older: tuple[Table, ...] = ()  # rows that other writers have in their place; only read
    # The names that a loaded model has: these `rows`, the last of the `older` ones, or `other`s.
    state_dict: Literal["rows", "older", "other"] = "rows"
    mtp_prefix: str = ""  # of its MTP layers, if they do not continue the numbers of the others
    mtp_if_asked: str = ""  # why its MTP layers are written only if `--set` gives their number
    mtp_stops: str = ""  # a program that does not load a file with its MTP layers
    prefixes: Prefixes = ()  # where it lies, if the engine has it only inside a multimodal model
    recodings: tuple[Recoding, ...] = ()  # in `gguf` and `mlx`: in place of rows for their roles
    constants: Mapping[str, Constant] = field(default_factory=dict)
    folds: Mapping[str, Fold] = field(default_factory=dict)  # a name may hold `{layer}`
    # The starts of names that nothing runs, each with the config's keys once those are left out.
    unused: Mapping[str, Facts] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)  # the type that a role must have

    # The config.
    keys: Keys = field(default_factory=dict)  # where they differ from the layout's usual ones
    # Keys that the engine obeys and transformers ignores, with the values that change nothing.
    engine_keys: Facts = field(default_factory=dict)
    signed: tuple[str, ...] = ()  # the keys of an mmproj file that must be I32, and not U32
    # Given a config and its facts, respells what the engine would not find under the flat keys.
    respell: Callable[[Config, Config], Config] = lambda config, _: config

    # The engine.
    assumes: Assumptions = field(default_factory=dict)
    # `optional`: it ties the head if none is stored. `none`: it runs the model without a head.
    # `copied`: it always ties the head, and needs the embedding stored again under that name.
    head: Literal["optional", "stored", "tied", "copied", "none"] = "optional"
    classifier: Classifier | None = None
    biases: str = "q k v"  # roles whose bias it loads, besides those that always have one
    rope_scalings: tuple[str, ...] = ()  # the kinds that it obeys, besides the layout's usual ones

    # A quantized folder in `hf`.
    stops_at: Mapping[str, str] = field(default_factory=dict)  # an engine: types that it fails at
    loses_scales: str = ""  # the types that transformers loads without their scales, and runs
    in_memory: Mapping[str, str] = field(default_factory=dict)  # parts of names that engines change

    # Which of several spellings applies.
    when: Formula | None = None  # a test of the models that are written in it
    claims: Callable[[Any], bool] | None = None  # a test of the stored configs that are read in it
    borrowed: bool = False  # it is another family's, and the engine runs the file as that family


@dataclass(frozen=True)
class Unsupported:
    """Stands in place of a spelling, where a layout could be expected to hold a family."""

    reason: str
