"""Every layout, in the order in which detection asks them."""

import importlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from refold.errors import RefoldError
from refold.layouts.layout import Layout
from refold.storage.folder import Source

# (name, module under refold.layouts, attribute). A module is imported when it is first asked.
_LAYOUTS = (
    ("codebook", "codebook.layout", "LAYOUT"),
    ("gguf", "adapters.gguf", "LAYOUT"),
    ("gguf", "gguf.layout", "LAYOUT"),
    ("mlc", "mlc.layout", "LAYOUT"),
    ("rtp-llm", "rtp_llm.layout", "LAYOUT"),
    ("rtp-llm", "rtp_llm.adapter", "LAYOUT"),
    ("megatron", "megatron.adapter", "LAYOUT"),
    ("megatron", "megatron.layout", "LAYOUT"),
    ("nemo", "adapters.nemo", "FUSED"),
    ("nemo-canonical", "adapters.nemo", "CANONICAL"),
    ("peft", "adapters.peft", "LAYOUT"),
    ("smoothquant", "smoothquant", "LAYOUT"),
    ("mistral", "mistral", "LAYOUT"),
    ("meta", "meta", "LAYOUT"),
    ("gpt-oss", "gpt_oss", "LAYOUT"),
    ("internlm2", "llama_dialects", "INTERNLM2"),
    ("internlm", "llama_dialects", "INTERNLM"),
    ("yi", "llama_dialects", "YI"),
    ("baichuan", "llama_dialects", "BAICHUAN"),
    ("phi-msft", "phi_dialects", "PHI_MSFT"),
    ("mixformer", "phi_dialects", "MIXFORMER"),
    ("hf", "hf", "LAYOUT"),
)
LAYOUT_NAMES = sorted({name for name, _, _ in _LAYOUTS})
_BY_SUFFIX = {".gguf": ["gguf"], ".nemo": ["nemo"]}


def all_layouts(name: str | None = None) -> Iterator[Layout[Any]]:
    for listed_name, module, attribute in _LAYOUTS:
        if name in (None, listed_name):
            yield getattr(importlib.import_module(f"refold.layouts.{module}"), attribute)


def _named(name: str) -> list[Layout[Any]]:
    """The layouts of this name, or the one in the layout file at this path."""
    if layouts := list(all_layouts(name.lower())):
        return layouts
    from refold.layouts.layout_file import load_layout_file

    return [load_layout_file(name, LAYOUT_NAMES)]


def source_layout(source: Source, name: str | None) -> tuple[Layout[Any], str]:
    """The layout of a source, and the evidence for it."""
    candidates = _named(name) if name else all_layouts()
    for layout in candidates:
        if evidence := layout.detect(source):
            return layout, evidence
    if name:
        return min(_named(name), key=lambda layout: layout.kind != "model"), "named by the user"
    inside = [name for name in source.folder.names() if name.endswith("/") and name[0] != "."]
    hint = f" Perhaps you mean a folder inside it, such as {inside[0]}" if inside else ""
    raise RefoldError(f"{source.name}: holds no checkpoint that refold recognises.{hint}")


def target_layouts(name: str | None, output_name: str) -> dict[str, Layout[Any]]:
    """By kind, since whether the source is a model or an adapter is not yet known."""
    names = [name] if name else _BY_SUFFIX.get(PurePath(output_name).suffix.lower(), ["hf", "peft"])
    return {layout.kind: layout for name in names for layout in _named(name)}
