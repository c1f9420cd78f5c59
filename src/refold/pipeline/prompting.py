"""What a model says about its text, found without parsing its vocabulary."""

from collections.abc import Iterator
from typing import Any

from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import scalar
from refold.layouts.common.reconcile import CONTEXT
from refold.model.facts import SPECIAL_TOKENS
from refold.model.model import Model
from refold.model.text_facts import text_facts, vocabulary_size
from refold.tokenizers import keys
from refold.tokenizers.hf_settings import chat_templates, read_settings
from refold.tokenizers.side_files import special_tokens
from refold.tokenizers.special_ids import end_ids, valid_ids

ID_ENDINGS = ("_token_id", "_token_ids")
_NO_PADDING = -1  # in the configs of early Llamas


def token_count(model: Model) -> int | None:
    tokens = (model.origin.metadata or {}).get(keys.TOKENS)
    return vocabulary_size(model) or (tokens.items[1] if tokens and tokens.items else None)


def context_length(model: Model) -> int | None:
    """Return the context that the engine is told, which a mend may have made shorter."""
    metadata = model.origin.metadata or {}
    stored = scalar(metadata, f"{scalar(metadata, ARCHITECTURE)}.context_length")
    configured = (model.origin.config or {}).get(CONTEXT)
    length = stored or configured or text_facts(model).get(CONTEXT)
    return length if type(length) is int else None


def end_tokens(model: Model) -> list[int]:
    """List the ids at which generation stops. In transformers, the generation config's win."""
    if model.origin.metadata:
        return end_ids(model.origin.metadata)
    stated = special_tokens(model.files).get("eos_token_id", text_facts(model).get("eos_token_id"))
    return valid_ids(stated, keys.MOST_TOKENS)


def has_chat_template(model: Model) -> bool:
    if model.origin.metadata:
        return any(key.startswith(keys.TEMPLATE) for key in model.origin.metadata)
    in_a_file = any(name.startswith(f"{keys.HF_TEMPLATE}.") for name in model.files)
    return in_a_file or bool(read_settings(model.files).get(keys.HF_TEMPLATE))


def read_templates(model: Model) -> dict[str, object]:
    """Return the chat templates by name. The usual one is `default`."""
    if metadata := model.origin.metadata:
        named = (key for key in metadata if f"{key}.".startswith(f"{keys.TEMPLATE}."))
        return {key[len(keys.TEMPLATE) + 1 :] or "default": metadata[key].plain for key in named}
    from refold.tokenizers.from_files import refusing_damage

    with refusing_damage():
        return {**chat_templates(model.files, read_settings(model.files))}


def bad_templates(model: Model) -> Iterator[str]:
    """Yield a sentence for each chat template with which no engine can make a prompt."""
    from refold.tokenizers.templates import explain_bad_template

    for name, text in read_templates(model).items():
        in_gguf = bool(model.origin.metadata)
        if text and (fault := explain_bad_template(str(text), in_gguf=in_gguf)):
            yield f"The chat template{f' {name:.60}' * (name != 'default')} {fault}."


def impossible_ids(model: Model) -> Iterator[str]:
    """Yield a sentence for each special token that the model names and does not have."""
    if metadata := model.origin.metadata:
        stated = {key: value.plain for key, value in metadata.items() if key.endswith(ID_ENDINGS)}
    else:
        stated = {key: text_facts(model).get(key) for key in SPECIAL_TOKENS}
        generating = special_tokens(model.files).items()
        stated |= {f"generation_config.json's {key}": ids for key, ids in generating}
    for key, ids in stated.items():
        if reason := why_impossible(key, ids, token_count(model)):
            yield f"{key} is {ids!r:.60}, {reason}."


def why_impossible(key: str, ids: Any, size: int | None) -> str | None:
    """Say what is wrong with the value of a key that holds one id or several."""
    for number in ids if isinstance(ids, list) else [ids]:
        if number is None or (number == _NO_PADDING and key.endswith("pad_token_id")):
            continue
        if type(number) is not int or number < 0:
            return "which is not the number of a token"
        if size and number >= size:
            return f"which is outside the vocabulary of {size:,} tokens"
    return None
