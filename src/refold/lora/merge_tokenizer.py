"""How the tokenizer that was saved with an adapter reaches the merged model and its config."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from refold.containers.documents import Document, json_blob, read_json
from refold.lora.merge_config import with_text_facts
from refold.model.config import Config, lookup
from refold.model.layer_names import text_config
from refold.model.model import Model
from refold.model.text_facts import vocabulary_size
from refold.storage.blob import Blob
from refold.tensors.notes import Notes
from refold.tokenizers.hf_settings import document, read_settings
from refold.tokenizers.side_files import has_tokenizer, is_tokenizer_file, with_tokenizer
from refold.tokenizers.special_ids import IDS

_GENERATION, _SETTINGS = "generation_config.json", "tokenizer_config.json"
_DECODER = "added_tokens_decoder"
_TEMPLATES = ("chat_template.", "additional_chat_templates/")
_END = "eos_token_id"


class _Tokenizer:
    """A tokenizer's files, each parsed when it is first needed."""

    def __init__(self, files: Mapping[str, Blob]) -> None:
        self.files = files

    @cached_property
    def settings(self) -> Document:
        return read_settings(self.files)

    @cached_property
    def definition(self) -> Document:
        return document(self.files, "tokenizer.json")

    @cached_property
    def ids(self) -> dict[Any, Any]:
        """The id of each token, as far as the JSON files give it."""
        own = lookup(self.definition, "model.vocab") or document(self.files, "vocab.json")
        if isinstance(own, list):  # Unigram's pieces, each with its score
            own = {piece[0]: n for n, piece in enumerate(own) if isinstance(piece, list) and piece}
        ids: dict[Any, Any] = dict(own) if isinstance(own, dict) else {}
        ids |= document(self.files, "added_tokens.json")
        listed, decoder = self.definition.get("added_tokens"), self.settings.get(_DECODER)
        for token in listed if isinstance(listed, list) else ():
            ids[_text(token)] = lookup(token, "id")
        for number, token in decoder.items() if isinstance(decoder, dict) else ():
            ids[_text(token)] = int(number) if number.isdecimal() else None
        return {text: number for text, number in ids.items() if text and type(number) is int}

    def special(self, kind: str) -> str | None:
        return _text(self.settings.get(f"{kind}_token"))

    @property
    def has_template(self) -> bool:
        in_a_file = any(name.startswith(_TEMPLATES) for name in self.files)
        return in_a_file or bool(self.settings.get("chat_template"))


def _text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def with_adapters_tokenizer(
    model: Model, files: Mapping[str, Blob], where: str, notes: Notes
) -> Model:
    """Return the model with the adapter's tokenizer and template, and configs to match."""
    offered = {name: blob for name, blob in files.items() if is_tokenizer_file(name)}
    if not offered:
        return model
    old, new = _Tokenizer(model.files), _Tokenizer(_respell_for_version_4(offered))
    if _is_saved_again(old, new):  # the base's own files load in more versions of transformers
        new = _Tokenizer(
            {n: b for n, b in offered.items() if n.startswith((*_TEMPLATES, _GENERATION))}
        )
    model = replace(model, files=_combine_files(model, old, new))
    for name in new.files:
        notes.add("info", "Taken from the adapter", name)
    tokenizer = new if has_tokenizer(new.files) else _Tokenizer(model.files)
    size = vocabulary_size(model)
    count = max(tokenizer.ids.values(), default=-1) + 1
    if size and count > size and count > max(old.ids.values(), default=-1) + 1:
        text = f"{where}: its tokenizer has {count:,} tokens, and the model has rows for {size:,}."
        remedy = "Give the resized model, or save the adapter with save_embedding_layers=True."
        notes.refuse("vocab_size", f"{text} It holds no embedding for the others. {remedy}")
    ids = {
        f"{kind}_token_id": number
        for kind in ("bos", "eos", "pad")
        if new.special(kind) != old.special(kind)
        and (number := tokenizer.ids.get(new.special(kind))) is not None
        and number < (size or count)
    }
    return _with_ids(model, ids, notes) if ids else model


def _is_saved_again(old: _Tokenizer, new: _Tokenizer) -> bool:
    """Return whether the adapter's files mean the base's tokenizer, but for its templates."""
    from refold.tokenizers.comparison import compare_tokenizers

    if not (has_tokenizer(old.files) and has_tokenizer(new.files)):
        return False
    if any(old.special(kind) != new.special(kind) for kind in IDS) or old.ids != new.ids:
        return False
    if new.settings.get("chat_template") not in (None, old.settings.get("chat_template")):
        return False
    ours, theirs = (Model(None, {}, files=dict(each.files)) for each in (old, new))
    found = compare_tokenizers(ours, theirs, ("chat template", "stop tokens"))
    return not (found.differences or found.unstated)


def _respell_for_version_4(files: dict[str, Blob]) -> dict[str, Blob]:
    """Spell what transformers 5 saves in tokenizer_config.json so that 4 loads it too."""
    stated = document(files, _SETTINGS)
    settings = dict(stated)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return files if settings == stated else files | {_SETTINGS: json_blob(_SETTINGS, settings)}


def _combine_files(model: Model, old: _Tokenizer, new: _Tokenizer) -> dict[str, Blob]:
    """Return the adapter's files, and those of the base that still hold beside them."""
    if not has_tokenizer(new.files):
        stale = [name for name in old.files if name.startswith(_TEMPLATES) and new.has_template]
        return {name: blob for name, blob in old.files.items() if name not in stale} | {**new.files}
    kept = [name for name in old.files if name.startswith(_TEMPLATES) and not new.has_template]
    # transformers 5 no longer saves SentencePiece's own file, which other runtimes read.
    binaries = [n for n in old.files if n.startswith("tokenizer.model") and n not in new.files]
    if binaries and (pieces := lookup(old.definition, "model.vocab")):
        kept += binaries if pieces == lookup(new.definition, "model.vocab") else []
    files = with_tokenizer(model, new.files).files | {name: old.files[name] for name in kept}
    return files | {**new.files}


def _with_ids(model: Model, ids: Config, notes: Notes) -> Model:
    """Return the model with these special ids.

    A new end token joins the old ones, as in Trainer.
    """
    for key, number in ids.items():
        notes.add("info", f"{key} is now {number}, as in the adapter's tokenizer.")
    stated = text_config(model.config)
    if _GENERATION not in model.files:
        return with_text_facts(model, **_after_old_ends(ids, stated)) if model.config else model
    generation = read_json(model.files[_GENERATION])
    generation |= _after_old_ends(ids, generation)
    model = replace(model, files=model.files | {_GENERATION: json_blob(_GENERATION, generation)})
    facts = _after_old_ends(ids, stated) if isinstance(stated.get(_END), list) else ids
    return with_text_facts(model, **facts) if model.config else model


def _after_old_ends(ids: Config, stated: Config) -> Config:
    if _END not in ids:
        return ids
    old = stated.get(_END)
    others = [n for n in (old if isinstance(old, list) else [old]) if n not in (None, ids[_END])]
    return ids | {_END: [ids[_END], *others]} if others else ids
