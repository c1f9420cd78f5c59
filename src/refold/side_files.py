"""The files that travel beside the weights: tokenizer, generation settings, licence."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from refold.containers.documents import read_json
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import INDEX_SUFFIX, WEIGHT_SUFFIXES
from refold.job import Job
from refold.model.facts import SPECIAL_TOKENS
from refold.model.model import Model
from refold.storage.blob import Blob
from refold.storage.folder import Source

_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "vocab.*", "*.tiktoken", "tekken.json")
_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *(
        "chat_template.*",
        "additional_chat_templates/*",
        "tokenization_*.py",
        "generation_config.json",
    ),
)
# Weights in any format, and files that describe the source's layout and would be false of another.
_LEFT_BEHIND = (
    *(f"*{suffix}" for suffix in (*WEIGHT_SUFFIXES, INDEX_SUFFIX)),
    *("*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.ot", "*.tflite", "*.mlmodel"),
    *("*.npz", "*.nemo", "*.distcp", "*.ckpt.*", "*.chk", "*.tar", "*.zip", ".*"),
    *("config.json", "params.json", "dtypes.json", "adapter_config.json", "smoothquant.ini"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
)
SETTINGS_SUFFIXES = (".json", ".jinja")  # a subfolder travels if it holds nothing else
_REMOTE_CODE = ("modeling_*.py", "configuration_*.py")


def _matches(name: str, globs: Collection[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def side_files(
    source: Source, *, own: Collection[str] = (), configured: bool = True
) -> dict[str, Blob]:
    """`own` are globs of the layout's own files.

    A file with no config beside it may lie in any folder, so then only a tokenizer is taken.
    """
    folder = source.folder
    names = folder.names()
    for inner in [name for name in names if configured and name.endswith("/")]:
        held = [] if inner.startswith((".", "original/")) else folder.names(inner)
        if all(name.endswith(SETTINGS_SUFFIXES) for name in held):
            names += [inner + name for name in held]
    return {
        name: folder.open(name)
        for name in names
        if not (name.endswith("/") or name == source.file or _matches(name, (*_LEFT_BEHIND, *own)))
        and (configured or not source.file or _matches(name, _TOKENIZER))
    }


def has_tokenizer(files: Collection[str]) -> bool:
    return any(_matches(name, _VOCABULARIES) for name in files)


def with_base_tokenizer(model: Model, job: Job) -> Model:
    """The base's tokenizer, whole, where the source has none that transformers reads."""
    if job.base is None or not {"tokenizer.json", "tokenizer_config.json"}.isdisjoint(model.files):
        return model
    offered = job.base.described.files if job.base.described else side_files(job.base.source)
    taken = {name: blob for name, blob in offered.items() if _matches(name, _TOKENIZER)}
    return replace(model, files=taken | {k: v for k, v in model.files.items() if k not in taken})


def with_tokenizer(model: Model, offered: Mapping[str, Blob]) -> Model:
    """The offered tokenizer in place of the model's, whose generation settings stay."""

    def replaced(name: str) -> bool:
        return _matches(name, _TOKENIZER) and name != "generation_config.json"

    kept = {name: blob for name, blob in model.files.items() if not replaced(name)}
    return replace(model, files=kept | {n: blob for n, blob in offered.items() if replaced(n)})


def special_tokens(files: dict[str, Blob]) -> dict[str, object]:
    """The ids that a generation config beside the weights states."""
    settings = (
        read_json(files["generation_config.json"]) if "generation_config.json" in files else {}
    )
    return {key: settings[key] for key in SPECIAL_TOKENS if key in settings}


def carried_files(model: Model, layout: str, job: Job) -> list[OutputFile]:
    """Model code stays behind when the layout changes, since it reads the old names."""
    if model.family and not has_tokenizer(model.files):
        job.notes.add("warning", "The source has no tokenizer. To add one, give --base.")
    same = layout == model.origin.layout
    kept = {n: blob for n, blob in model.files.items() if same or not _matches(n, _REMOTE_CODE)}
    return [plain_file(name, blob) for name, blob in kept.items()]
