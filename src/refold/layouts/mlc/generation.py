"""The part of mlc-chat-config.json about text: sampling, the tokenizer and the chat format."""

from refold.containers.documents import Document, read_json
from refold.layouts.mlc.conversations import CONVERSATIONS, PLAIN, find_conversation
from refold.layouts.mlc.model_config import NAME
from refold.model.job import Job
from refold.model.model import Model
from refold.spellings.mlc import DEFAULT_TOKENS
from refold.tensors.notes import Notes
from refold.tokenizers.hf_settings import chat_templates, read_settings
from refold.tokenizers.mlc import Tokenizer
from refold.tokenizers.side_files import TOKENIZER, has_tokenizer

CONV_TEMPLATE = "conv_template"
_SAMPLING = {
    "temperature": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "top_p": 1.0,
}
SETTINGS = (CONV_TEMPLATE, *_SAMPLING)


def generation_fields(model: Model, job: Job) -> Document:
    """Return the sampling fields: from `--set`, an MLC source, or else the model's configs."""
    earlier = (model.origin.config or {}) if model.origin.layout == NAME else {}
    stored = model.files.get("generation_config.json")
    stated: Document = {}
    for source in (model.config, read_json(stored) if stored else {}, earlier, job.options.set):
        stated |= {k: source[k] for k in (*_SAMPLING, *DEFAULT_TOKENS) if source.get(k) is not None}
    fields, tokenizer = _SAMPLING | DEFAULT_TOKENS | stated, Tokenizer(model.files)
    if not {"tokenizer.json", "tokenizer.model", "vocab.json"}.intersection(tokenizer.files):
        text = "MLC needs tokenizer.json, tokenizer.model or vocab.json to run."
        if has_tokenizer(model.files):
            job.notes.refuse(TOKENIZER, f"{text} Put one of those beside the weights.")
        else:
            job.notes.add("warning", text)
    conversation = earlier.get(CONV_TEMPLATE)
    if CONV_TEMPLATE in job.options.set or not isinstance(conversation, dict):
        chosen = CONV_TEMPLATE in job.options.set
        usual = PLAIN if chosen else _conversation_of(model, job.notes)
        name = job.setting(CONV_TEMPLATE, usual, tuple(CONVERSATIONS))
        bos, eos = _ids(stated.get("bos_token_id")), _ids(fields["eos_token_id"])
        conversation = CONVERSATIONS[name].document(name, tokenizer, bos, eos)
    vocabulary = model.facts["vocab_size"]
    return fields | {
        "active_vocab_size": min(tokenizer.size or vocabulary, vocabulary),
        "tokenizer_files": tokenizer.files,
        "tokenizer_info": tokenizer.info,
        CONV_TEMPLATE: conversation,
        "model_task": "chat",
    }


def _conversation_of(model: Model, notes: Notes) -> str:
    """Return the format of a model's chat template. One that has none only completes text."""
    template = chat_templates(model.files, read_settings(model.files)).get("default")
    name = find_conversation(template) if template else PLAIN
    if name is None:
        notes.refuse(
            CONV_TEMPLATE,
            "MLC takes no Jinja, and refold knows no format with this chat template's markers, so "
            f"chats would be plain completion. Choose with --set {CONV_TEMPLATE}=NAME, from "
            f"{', '.join(CONVERSATIONS)}.",
        )
    elif template:
        notes.add("info", f"Chats get MLC's {name} format, which has the chat template's markers.")
    return name or PLAIN


def _ids(stated: object) -> list[int]:
    return [n for n in (stated if isinstance(stated, list) else [stated]) if type(n) is int]
