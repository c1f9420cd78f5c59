"""Every layout, in the order in which detection asks them."""

import fnmatch
import importlib
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from refold.basics.errors import RefoldError
from refold.catalog import family_named
from refold.containers.shards import STANDARD_NAMES
from refold.containers.state_dict import is_training_state
from refold.containers.weight_set import WeightSource
from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Layout
from refold.model.rows import overlay
from refold.pipeline.trainers import TRAINER_NAMES
from refold.storage.folder import Source

if TYPE_CHECKING:
    from refold.layouts.common.in_house import InHouse


class _Listing(NamedTuple):
    name: str
    place: str  # a module under refold.layouts, and the attribute if it is not LAYOUT
    signs: str = "*"  # globs; a folder with none of these is not worth importing the module for
    files: str = ""  # those that describe this layout, and so would be false beside another


_MEGATRON = (
    "latest_checkpointed_* iter_*/ release/ ?p_rank_*/ *weights/ model_weights.ckpt *.distcp"
)
_MEGATRON += " .metadata common.pt dist_ckpt/ model/"
_CONSOLIDATED = "params.json consolidated* consolidated.safetensors consolidated.{:02d}.pth"
_LAYOUTS = (
    _Listing("codebook", "codebook.layout", "codebook.json"),
    _Listing("gguf", "gguf.layout", "*.gguf"),
    _Listing("gguf", "gguf.adapter", "*.gguf"),
    _Listing("mlc", "mlc.layout", "*-cache.json mlc-chat-config.json"),
    _Listing("rtp-llm", "rtp_llm.layout", "model.safetensors.index.json"),
    _Listing("rtp-llm", "rtp_llm.adapter", ""),
    _Listing("megatron", "megatron.adapter", _MEGATRON),
    _Listing("megatron", "megatron.layout", _MEGATRON),
    _Listing("torchtitan", "torchtitan", "step-*/ *.distcp"),
    _Listing("nemo", "nemo.layout:FUSED", "model_config.yaml"),
    _Listing("nemo-canonical", "nemo.layout:CANONICAL", "model_config.yaml"),
    _Listing("mlx", "mlx.adapter", "adapters.safetensors"),
    _Listing(
        "peft", "peft.layout", "adapter_model.safetensors *adapter* *lora*", "adapter_config.json"
    ),
    _Listing("smoothquant", "smoothquant", "smoothquant.ini llama2.pt", "smoothquant.ini"),
    _Listing("mistral", "consolidated.mistral", "params.json"),
    _Listing("meta", "consolidated.meta", _CONSOLIDATED, "params.json"),
    _Listing("gpt-oss", "gpt_oss", files="dtypes.json"),
    _Listing("internlm2", "dialects.layout:INTERNLM2"),
    _Listing("internlm", "dialects.layout:INTERNLM"),
    _Listing("yi", "dialects.layout:YI"),
    _Listing("baichuan", "dialects.layout:BAICHUAN"),
    _Listing("phi-msft", "dialects.layout:PHI_MSFT"),
    _Listing("mixformer", "dialects.layout:MIXFORMER"),
    _Listing("mlx", "mlx.layout", "config.json"),
    _Listing("hf", "hf.layout", files="config.json quant*_config.json hf_quant_config.json"),
)
LAYOUT_NAMES = sorted({listing.name for listing in _LAYOUTS})
LAYOUT_FILES = [glob for listing in _LAYOUTS for glob in listing.files.split()]
# What a server that lists nothing is asked for.
_USUAL_FILES = [
    *STANDARD_NAMES,
    *(
        name
        for listing in _LAYOUTS
        for name in f"{listing.signs} {listing.files}".split()
        if not set("*?/") & set(name)
    ),
]
_STEP = re.compile(r"(?:.*(?:checkpoint|ckpt|step|iter|epoch)[-_=]?)?(\d{1,18})/")
NAMED_BY_THE_USER = "named by the user"  # in place of evidence
_BY_SUFFIX = {".gguf": "gguf", ".nemo": "nemo"}


def _load(listing: _Listing) -> Layout[Any]:
    module, _, attribute = listing.place.partition(":")
    layout: Layout[Any] = getattr(
        importlib.import_module(f"refold.layouts.{module}"), attribute or "LAYOUT"
    )
    return layout


def all_layouts(name: str | None = None) -> Iterator[Layout[Any]]:
    return (_load(listing) for listing in _LAYOUTS if name in (None, listing.name))


def _likely_layouts(source: Source) -> Iterator[Layout[Any]]:
    """Yield the layouts to ask.

    A file that the user names may be an archive or a GGUF under any name, so all are asked.
    """
    if isinstance(source, WeightSource) and source.gathered:  # whatever else lies in the folder
        return (_load(listing) for listing in _LAYOUTS if listing.signs == "*")
    if source.file:
        return all_layouts()
    names = [name.lower() for name in source.folder.names()]
    return (
        _load(listing)
        for listing in _LAYOUTS
        if any(fnmatch.filter(names, sign) for sign in listing.signs.split())
    )


def layouts_named(name: str) -> list[Layout[Any]]:
    """Return the layouts of this name, or the one in the layout file at this path."""
    if layouts := list(all_layouts(name.lower())):
        return layouts
    if name.lower() in TRAINER_NAMES:
        raise RefoldError(f"refold reads the {name} layout but does not write it.")
    from refold.layouts.layout_file.document import read_layout_file

    return [_load_file(read_layout_file(name, sorted([*LAYOUT_NAMES, *TRAINER_NAMES])))]


def _load_file(file: "InHouse") -> Layout[Any]:
    """Return a layout file's layout: its own rows, over those of the one that it is like."""
    from refold.layouts.layout_file.document import require_every_role
    from refold.layouts.layout_file.layout import FileLayout

    if file.like is None:
        return FileLayout(file, {"": file.rows})
    like = (layout for layout in all_layouts(file.like) if layout.kind == "model")
    spellings = [each for layout in like for each in layout.spellings(file.family)]
    if not spellings:
        raise RefoldError(f"{file.path}: {file.like} does not hold a {file.family.name} model.")
    forms = spellings if file.like == HF else spellings[:1]
    tables = {each.name: overlay(each.rows, file.rows) for each in forms}
    require_every_role(file, tables.values())
    return FileLayout(file, tables)


def in_house_layout(source: Source, names: Iterable[str | None]) -> tuple[Layout[Any], str] | None:
    """Return the layout for a source of the `model_type` that one of these layout files names.

    A file that is like `megatron` stands for its model under transformers' names too.
    """
    built_in = [*LAYOUT_NAMES, *TRAINER_NAMES]
    paths = [name for name in names if name and name.lower() not in built_in]
    if not paths:
        return None
    from refold.layouts.layout_file.document import read_layout_file

    files = [read_layout_file(path, sorted(built_in)) for path in paths]
    for file in sorted(files, key=lambda file: file.like == "megatron"):
        layout = _load_file(file.in_transformers() if file.like == "megatron" else file)
        if family_named(file.model_type) is None and (evidence := layout.detect(source)):
            return layout, evidence
    return None


def source_layout(source: Source, name: str | None) -> tuple[Layout[Any], str]:
    """Return the layout of a source, and the evidence for it."""
    source.folder.look_for(_USUAL_FILES)
    candidates = layouts_named(name) if name else _likely_layouts(source)
    for layout in candidates:
        if evidence := layout.detect(source):
            return layout, evidence
    if source.refusal and not source.folder.names():
        raise source.refusal
    if name:
        return min(layouts_named(name), key=lambda each: each.kind != "model"), NAMED_BY_THE_USER
    inside = _likeliest_folder(source.folder.names())
    hint = f" Perhaps you mean a folder inside it, such as {inside}" if inside else ""
    raise RefoldError(f"{source.name}: holds no checkpoint that refold recognises.{hint}")


def _likeliest_folder(names: list[str]) -> str | None:
    """Return the newest step among these entries, or else the first that may hold a model."""

    def step(name: str) -> int:
        match = _STEP.fullmatch(name)
        return int(match[1]) if match else -1

    folders = (name for name in names if name.endswith("/") and name[0] != ".")
    return max((name for name in folders if not is_training_state(name)), key=step, default=None)


def target_layouts(name: str | None, output_name: str) -> dict[str, Layout[Any]]:
    """Return the target layouts by kind, as the source may yet prove a model or an adapter."""
    name = name or _BY_SUFFIX.get(PurePath(output_name).suffix.lower())
    names = [name] if name else ["hf", "peft"]
    return {layout.kind: layout for name in names for layout in layouts_named(name)}
