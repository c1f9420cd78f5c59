"""The files that travel beside the weights: tokenizer, generation settings, licence."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from refold.basics.errors import RefoldError, TransientError, listed
from refold.containers.documents import read_json, read_whole, refuse_impostor, refuse_lfs_pointer
from refold.containers.gguf.values import scalar
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import INDEX_SUFFIX, WEIGHT_SUFFIXES
from refold.containers.state_dict import is_training_state
from refold.model.facts import SPECIAL_TOKENS
from refold.model.job import Job
from refold.model.model import Model
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source
from refold.tensors.notes import Notes
from refold.tokenizers.keys import BYTE_LEVEL, MODEL, PRE, TOKENS

_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model*", "vocab.*", "*.tiktoken", "tekken.json"),
    *("tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
)
_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*", "tokenization_*.py"),
    "generation_config.json",
)
_MODULES = "modules.json"  # sentence-transformers' list of the subfolders that make up a model
# What a server that lists nothing is asked for.
_USUAL = (
    *(name for name in _TOKENIZER if "*" not in name),
    *("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json", _MODULES),
)
_WEIGHTS = (
    *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES),
    *("*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.ot", "*.tflite", "*.mlmodel"),
    *("*.npz", "*.nemo", "*.distcp", "*.ckpt.*"),
)
_LEFT_BEHIND = (*_WEIGHTS, f"*{INDEX_SUFFIX}", "*.chk", "*.tar", "*.zip", ".*")
# Subfolders that hold the same model in another format, or at another step.
_OTHER_COPIES = (
    *("original/", "onnx/", "openvino/", "coreml/", "metal/"),
    *("checkpoint-*/", "global_step*/", "iter_*/", "release/", "sharded/", "pytorch_model_fsdp_*/"),
)
SETTINGS_SUFFIXES = (".json", ".jinja")  # a subfolder travels if it holds nothing else
_LOADED = ("*.py", "*config*.json", _MODULES, *_WEIGHTS)  # an engine may need these, too
TOKENIZER = "tokenizer"  # the name of a difference
_REMOTE_CODE = ("modeling_*.py", "configuration_*.py")


def _matches(name: str, globs: Collection[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def side_files(
    source: Source, *, own: Collection[str] = (), configured: bool = True
) -> dict[str, Blob]:
    """Return the files beside the weights, except for the globs in `own`.

    A file with no config beside it may lie in any folder, so then only a tokenizer is taken.
    A file that cannot be had is named in the folder's findings.
    """
    folder = source.folder
    folder.look_for(_USUAL)
    if configured and not folder.lists_everything:
        folder.findings.warn(f"{folder.name} lists no files, so only the usual names are tried.")
    names = [
        name
        for name in folder.names()
        if not (name.endswith("/") or name == source.file or _matches(name, (*_LEFT_BEHIND, *own)))
        and (configured or not source.file or _matches(name, _TOKENIZER))
    ]
    if configured:
        names += _in_subfolders(folder, own)
    return {name: blob for name in names if (blob := _readable(folder, name))}


def _in_subfolders(folder: Folder, own: Collection[str]) -> Iterator[str]:
    modules = _module_folders(folder)
    for inner in folder.names():
        if not inner.endswith("/") or _matches(inner, (".*", "original/", *own)):
            continue
        held = _list_or_warn(folder, inner)
        if inner in modules:
            yield from (name for name in _files_under(folder, inner) if "/." not in name)
        elif all(name.endswith(SETTINGS_SUFFIXES) for name in held):
            yield from (inner + name for name in held if not name.endswith(INDEX_SUFFIX))


def _module_folders(folder: Folder) -> set[str]:
    if folder.has(_MODULES) and (blob := _readable(folder, _MODULES)):
        with suppress(ValueError, LookupError, TypeError, RecursionError):  # another program's
            return {f"{module['path']}/" for module in json.loads(read_whole(blob))}
    return set()


def _list_or_warn(folder: Folder, path: str) -> list[str]:
    try:
        return folder.names(path)
    except TransientError:
        raise
    except RefoldError as error:
        folder.findings.warn(str(error))
        return []


def _files_under(folder: Folder, path: str, depth: int = 2) -> Iterator[str]:
    for name in _list_or_warn(folder, path):
        if not name.endswith("/"):
            yield path + name
        elif depth > 1:
            yield from _files_under(folder, path + name, depth - 1)


def _readable(folder: Folder, name: str) -> Blob | None:
    try:
        blob = folder.open(name)
        (refuse_impostor if _matches(name, _VOCABULARIES) else refuse_lfs_pointer)(blob)
    except TransientError:
        raise
    except RefoldError as error:
        folder.findings.unreadable[str(error)] = name
        return None
    return blob


def report_findings(source: Source, notes: Notes, *, used: bool = True) -> None:
    """Pass on what reading a folder has shown. `used` says whether its side files are wanted."""
    findings = source.folder.findings
    for text in findings.warnings:
        notes.add("warning", text)
    for text, name in findings.unreadable.items():
        if used and name and _matches(name, (*_TOKENIZER, *_LOADED)):
            notes.refuse(TOKENIZER if is_tokenizer_file(name) else "side_files", text)
        else:
            notes.add("warning", f"Left out {text}")


def refuse_lost_tokenizer(model: Model, layout: str, notes: Notes) -> None:
    """Refuse to leave behind a GGUF's tokenizer, of which refold can make no files."""
    if holds_tokenizer(model) and layout != model.origin.names and not has_tokenizer(model.files):
        text = "refold does not know the GGUF's tokenizer, so the result would have none."
        is_uncut = scalar(model.origin.metadata or {}, MODEL) == BYTE_LEVEL
        remedy = f", or name its pre-tokenizer with --set {PRE}=NAME" * is_uncut
        notes.refuse(TOKENIZER, f"{text} Give a model that has it with --base{remedy}.")


def report_lost_folders(
    source: Source, carried: Collection[str], in_folder: bool, notes: Notes
) -> None:
    """Name the subfolders with weights or a tokenizer that do not reach the output.

    `carried` are the model's side files, which only an output that is a folder can hold.
    """
    folder, lost = source.folder, []
    travelling = {name.partition("/")[0] + "/" for name in carried}
    for inner in folder.names() if not source.file else ():
        used = in_folder if inner in travelling else folder.has_opened(inner)
        if used or not inner.endswith("/") or inner.startswith(".") or is_training_state(inner):
            continue
        held = (path.rpartition("/")[2] for path in _files_under(folder, inner))
        if any(_matches(name, (*_WEIGHTS, *_VOCABULARIES)) for name in held):
            lost.append(inner)
    if copies := [name for name in lost if _matches(name, _OTHER_COPIES)]:
        notes.add("info", f"Left out other copies of the model: {listed(copies)}")
    if parts := [name for name in lost if name not in copies]:
        text = f"Left out the weights or tokenizer in {listed(parts)}."
        notes.caveat("subfolders", f"{text} Convert or copy what the model needs from there.")


def without(files: Mapping[str, Blob], globs: Collection[str]) -> dict[str, Blob]:
    return {name: blob for name, blob in files.items() if not _matches(name, globs)}


def is_tokenizer_file(name: str) -> bool:
    return _matches(name, _TOKENIZER)


def has_tokenizer(files: Collection[str]) -> bool:
    return any(_matches(name, _VOCABULARIES) for name in files)


def holds_tokenizer(model: Model) -> bool:
    return has_tokenizer(model.files) or TOKENS in (model.origin.metadata or {})


def needs_base_tokenizer(model: Model) -> bool:
    return {"tokenizer.json", "tokenizer_config.json"}.isdisjoint(model.files)


def with_base_tokenizer(model: Model, job: Job) -> Model:
    """Return the base's tokenizer, whole, where the source has none that transformers reads."""
    if job.base is None or not needs_base_tokenizer(model):
        return model
    offered = job.base.described.files if job.base.described else side_files(job.base.source)
    taken = {name: blob for name, blob in offered.items() if _matches(name, _TOKENIZER)}
    return replace(model, files=taken | {k: v for k, v in model.files.items() if k not in taken})


def with_tokenizer(model: Model, offered: Mapping[str, Blob]) -> Model:
    """Return the offered tokenizer in place of the model's, whose generation settings stay."""

    def is_replaced(name: str) -> bool:
        return _matches(name, _TOKENIZER) and name != "generation_config.json"

    kept = {name: blob for name, blob in model.files.items() if not is_replaced(name)}
    return replace(model, files=kept | {n: blob for n, blob in offered.items() if is_replaced(n)})


def special_tokens(files: dict[str, Blob]) -> dict[str, object]:
    """Return the ids that a generation config beside the weights states."""
    settings = (
        read_json(files["generation_config.json"]) if "generation_config.json" in files else {}
    )
    return {key: settings[key] for key in SPECIAL_TOKENS if key in settings}


def has_code(files: Collection[str]) -> bool:
    return any(_matches(name, _REMOTE_CODE) for name in files)


def with_code_of(base: Model | None, model: Model) -> Model:
    """Return the model with the base's code, if any, in place of the model code that it had."""
    kept = {name: blob for name, blob in model.files.items() if not _matches(name, _REMOTE_CODE)}
    code = {name: blob for name, blob in base.files.items() if name.endswith(".py")} if base else {}
    return replace(model, files=kept | code)


def carried_files(
    model: Model, layout: str, job: Job, *, with_code: bool = False
) -> list[OutputFile]:
    """Model code stays behind when the layout changes, since it reads the old names."""
    if model.family and not has_tokenizer(model.files):
        remedy = "Nor has --base." if job.base else "To add one, give --base."
        job.notes.add("warning", f"The source has no tokenizer. {remedy}")
    same = with_code or layout == model.origin.layout
    kept = {n: blob for n, blob in model.files.items() if same or not _matches(n, _REMOTE_CODE)}
    return [plain_file(name, blob) for name, blob in kept.items()]
