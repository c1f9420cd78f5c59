"""`--set`: refusing what cannot be right, and reaching the side files that would overrule it."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.documents import json_blob
from refold.model.facts import SPECIAL_TOKENS
from refold.model.model import Model
from refold.pipeline.prompting import ID_ENDINGS, token_count, why_impossible
from refold.storage.blob import Blob
from refold.storage.locate import local_path
from refold.tensors.notes import Notes
from refold.tokenizers.hf_settings import TEMPLATE_FILE, document
from refold.tokenizers.keys import HF_TEMPLATE, TEMPLATE

_POSITIVE = ("max_position_embeddings", "context_length", "rope_theta", "freq_base")
_NOT_NEGATIVE = ("_eps", "_epsilon")
_LIKE_A_FILE = re.compile(r"@[^@\n]*(/[^\n]*|\.\w+)")
_GENERATION = "generation_config.json"


def apply_settings(model: Model, settings: Mapping[str, Any], notes: Notes) -> Model:
    """Check the values of `--set`, and put them into the side files."""
    for key, value in settings.items():
        if reason := _why_impossible(key, value, model):
            raise RefoldError(f"--set {key}: cannot be {value!r:.60}, {reason}.")
        if value is not None and _is_template_key(key):
            _refuse_bad_template(key, value, notes)
        elif _LIKE_A_FILE.fullmatch(str(value)) and not os.path.exists(local_path(value[1:])):
            notes.refuse(key, f"--set {key}: there is no file {value[1:]}, so it would be text.")
    files = dict(model.files)
    ids = {key: settings[key] for key in SPECIAL_TOKENS if key in settings}
    if ids and _GENERATION in files:
        files[_GENERATION] = json_blob(_GENERATION, document(files, _GENERATION) | ids)
    if HF_TEMPLATE in settings:
        files = _with_template(files, settings[HF_TEMPLATE])
    return replace(model, files=files)


def _is_template_key(key: str) -> bool:
    return key == HF_TEMPLATE or f"{key}.".startswith(f"{TEMPLATE}.")


def _refuse_bad_template(key: str, text: str, notes: Notes) -> None:
    from refold.tokenizers.templates import explain_bad_template

    is_file = "{" not in text and os.path.isfile(local_path(text))
    if fault := explain_bad_template(text, in_gguf=key != HF_TEMPLATE and not is_file):
        remedy = f" To read that file, give --set {shlex.quote(f'{key}=@{text}')}" * is_file
        notes.refuse(HF_TEMPLATE, f"--set {key}: the template {fault}.{remedy}")


def _why_impossible(key: str, value: Any, model: Model) -> str | None:
    if value is None:
        return None
    if key.endswith(ID_ENDINGS):
        return why_impossible(key, value, token_count(model))
    if _is_template_key(key):
        if not isinstance(value, str):
            return "which is not text"
        if value.startswith("@") and "{" not in value:
            return "which is neither a file nor a template"
    is_number = type(value) in (int, float)
    if key.endswith(_POSITIVE) and not (is_number and value > 0):
        return "which is not a number above zero"
    if key.endswith(_NOT_NEGATIVE) and not (is_number and value >= 0):
        return "which is not zero or a number above it"
    return None


def _with_template(files: dict[str, Blob], template: str | None) -> dict[str, Blob]:
    """Put it in a file of its own, and wherever older readers find one."""
    files = {name: blob for name, blob in files.items() if name != TEMPLATE_FILE}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if HF_TEMPLATE in (settings := document(files, name)):
            files[name] = json_blob(name, settings | {HF_TEMPLATE: template})
    if template is not None:
        files[TEMPLATE_FILE] = Blob.holding(template.encode(errors="replace"), TEMPLATE_FILE)
    return files
