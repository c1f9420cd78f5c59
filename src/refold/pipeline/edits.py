"""`--set`: refusing what cannot be right, and reaching the side files that would overrule it."""

import json
import os
import re
from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.model.facts import SPECIAL_TOKENS
from refold.model.job import Job
from refold.model.model import Model
from refold.pipeline.prompting import ID_ENDINGS, token_count, why_impossible
from refold.storage.blob import Blob
from refold.tokenizers.hf_settings import TEMPLATE_FILE, document
from refold.tokenizers.keys import HF_TEMPLATE

_POSITIVE = ("max_position_embeddings", "context_length", "rope_theta", "freq_base")
_NOT_NEGATIVE = ("_eps", "_epsilon")
_LIKE_A_FILE = re.compile(r"@[^@\n]*(/[^\n]*|\.\w+)")
_GENERATION = "generation_config.json"


def edited(model: Model, job: Job) -> Model:
    for key, value in job.options.set.items():
        if reason := _why_impossible(key, value, model):
            raise RefoldError(f"--set {key}: cannot be {value!r:.60}, {reason}.")
        if _LIKE_A_FILE.fullmatch(str(value)) and not os.path.exists(value[1:]):
            job.notes.add("warning", f"--set {key}: there is no file {value[1:]}, so it is text.")
    settings, files = job.options.set, dict(model.files)
    ids = {key: settings[key] for key in SPECIAL_TOKENS if key in settings}
    if ids and _GENERATION in files:
        files[_GENERATION] = _json(document(files, _GENERATION) | ids, _GENERATION)
    if HF_TEMPLATE in settings:
        files = _with_template(files, settings[HF_TEMPLATE])
    return replace(model, files=files)


def _why_impossible(key: str, value: Any, model: Model) -> str | None:
    if value is None:
        return None
    if key.endswith(ID_ENDINGS):
        return why_impossible(key, value, token_count(model))
    if key.endswith(HF_TEMPLATE):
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
            files[name] = _json(settings | {HF_TEMPLATE: template}, name)
    if template is not None:
        files[TEMPLATE_FILE] = Blob.holding(template.encode(errors="replace"), TEMPLATE_FILE)
    return files


def _json(content: Document, name: str) -> Blob:
    return Blob.holding(f"{json.dumps(content, indent=2)}\n".encode(), name)
