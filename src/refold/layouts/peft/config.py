"""adapter_config.json: what it says about the maths, and how one is written."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.model.adapter import ALPHA, FAN_IN_FAN_OUT, INITIALIZATION, Update

CONFIG = "adapter_config.json"
# Fields that change no number, with what is written when nothing states them.
DESCRIPTIVE: Document = {
    "auto_mapping": None,
    "base_model_name_or_path": None,
    "inference_mode": True,
    "lora_dropout": 0.0,
    "revision": None,
    "task_type": "CAUSAL_LM",
}
# Fields that say which modules are in the file.
SELECTING: Document = {
    "bias": "none",
    FAN_IN_FAN_OUT: False,
    "layers_pattern": None,
    "layers_to_transform": None,
    "modules_to_save": None,
    "target_modules": None,
}
TOKEN_IDS = "trainable_token_indices"
NEWER_SELECTING = ("exclude_modules", "target_parameters", "ensure_weight_tying", TOKEN_IDS)
TOKENS_ALONE = "TRAINABLE_TOKENS"  # the method that trains a few tokens, and has no factors

_LEAVE_THE_BASE_ALONE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_NOT_PLAIN = (
    *("layer_replication", "alora_invocation_tokens"),
    *("invocation_string", "use_qalora", "use_bdlora"),
)
_OF_TRAINING_ALONE = ("eva", "loftq", "corda", "astra", "lora_ga", "megatron", "runtime")

_PLAIN_PATTERN = re.compile(r"\^?(?:\w|\\?\.)+")
_LONGEST_MODULE = 160
_MOST_EXPRESSIONS = 500


def require_plain_lora(config: Document, where: str) -> None:
    method = config.get("peft_type") or "LORA"
    if method not in ("LORA", TOKENS_ALONE):
        raise RefoldError(f"{where}: the method {method!r:.60} is not LoRA, which refold reads.")
    for key, value in config.items():
        variant = key.endswith("_config") and key.removesuffix("_config") not in _OF_TRAINING_ALONE
        if value and (variant or key in _NOT_PLAIN):
            raise RefoldError(
                f"{where}: with {key}, the adapter is not a plain update of weights. Use PEFT."
            )
    if (start := config.get(INITIALIZATION)) not in _LEAVE_THE_BASE_ALONE:
        raise RefoldError(
            f"{where}: {INITIALIZATION}={start!r:.40} changed the base weights before training, so "
            "the adapter does not fit the stock model. If your base is the changed one, give "
            f"--set {INITIALIZATION}=true."
        )


def names_in(config: Document, key: str, where: str) -> list[str]:
    names = config.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RefoldError(f"{where}: {key} should be a list of names.")
    return names


def token_ids(config: Document, module: str, where: str) -> tuple[int, ...]:
    """Return the tokens whose rows of `module` were trained. A tied head has the embedding's."""
    stated = config.get(TOKEN_IDS) or config.get("token_indices")
    if isinstance(stated, dict):
        own = [ids for ending, ids in stated.items() if module.endswith(ending)]
        stated = next(iter(own or stated.values()))
    if not isinstance(stated, list) or not all(type(n) is int and 0 <= n < 2**24 for n in stated):
        raise RefoldError(
            f"{where}: holds trained rows of {module}, and no {TOKEN_IDS} in {CONFIG} lists the "
            "ids of their tokens."
        )
    return tuple(stated)


def suffixes(module: str) -> Iterator[str]:
    """Yield the path itself, and each ending that follows a dot."""
    yield module
    yield from (module[dot.end() :] for dot in re.finditer(r"\.", module))


class Patterns:
    """`rank_pattern` or `alpha_pattern`: the first key that matches a suffix gives the value."""

    def __init__(self, config: Document, key: str, where: str) -> None:
        patterns = config.get(key) or {}
        if not isinstance(patterns, dict):
            raise RefoldError(f"{where}: {key} should map module names to numbers.")
        self._values = list(patterns.values())
        self._plain: dict[str, int] = {}  # there may be one for every module
        self._expressions: dict[int, re.Pattern[str]] = {}
        for number, pattern in enumerate(patterns):
            if _PLAIN_PATTERN.fullmatch(pattern):
                self._plain.setdefault(pattern.replace("\\", ""), number)
            else:
                self._expressions[number] = _compile_pattern(pattern, f"{where}: {key}")
            if len(self._expressions) > _MOST_EXPRESSIONS:
                raise RefoldError(f"{where}: {key} has over {_MOST_EXPRESSIONS} expressions.")

    def get(self, module: str, default: Any) -> Any:
        names = (f"^{module}", *suffixes(module))
        found = [self._plain[name] for name in names if name in self._plain]
        found += [n for n, e in self._expressions.items() if e.match(module[-_LONGEST_MODULE:])]
        return self._values[min(found)] if found else default


def _compile_pattern(pattern: str, where: str) -> re.Pattern[str]:
    """Compile an expression of an untrusted file, unless it could backtrack for long."""
    repeats, choices = (sum(map(pattern.count, marks)) for marks in ("*+{", "(?"))
    if repeats > 3 or choices > 4 or len(pattern) > 400 or re.search(r"\)[*+{]", pattern):
        raise RefoldError(f"{where} has {pattern!r:.80}, which is too intricate. List the names.")
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError) as error:
        raise RefoldError(f"{where} has {pattern!r:.80}, not a regular expression.") from error


def scaling(updates: Mapping[str, Update]) -> Document:
    """Return the fields that decide the maths.

    `updates` are under the names that patterns match.
    """
    each = list(updates.values())
    (rank, alpha), _ = Counter((u.rank, u.alpha) for u in each).most_common(1)[0]
    fields = {
        "peft_type": "LORA",
        INITIALIZATION: True,
        "r": rank,
        ALPHA: alpha,
        "rank_pattern": {name: u.rank for name, u in updates.items() if u.rank != rank},
        "alpha_pattern": {name: u.alpha for name, u in updates.items() if u.alpha != alpha},
        "use_rslora": each[0].rslora,
        "use_dora": any(u.magnitude for u in each),
    }
    # Older releases of PEFT refuse a key that they do not know.
    return fields | ({"lora_bias": True} if any(u.bias for u in each) else {})
