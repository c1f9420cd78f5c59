"""Every layout, in the order in which detection asks them."""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any, Literal

from refold.errors import RefoldError
from refold.layouts.layout import Layout
from refold.storage.folder import Source

Kind = Literal["model", "adapter"]

# (name, kind, module under refold.layouts, attribute). A module is imported when it is first asked.
_LAYOUTS: tuple[tuple[str, Kind, str, str], ...] = (
    ("codebook", "model", "codebook.layout", "LAYOUT"),
    ("gguf", "adapter", "adapters.gguf", "LAYOUT"),
    ("gguf", "model", "gguf.layout", "LAYOUT"),
    ("mlc", "model", "mlc.layout", "LAYOUT"),
    ("rtp-llm", "model", "rtp_llm.layout", "LAYOUT"),
    ("rtp-llm", "adapter", "rtp_llm.adapter", "LAYOUT"),
    ("megatron", "adapter", "megatron.adapter", "LAYOUT"),
    ("megatron", "model", "megatron.layout", "LAYOUT"),
    ("nemo", "adapter", "adapters.nemo", "FUSED"),
    ("nemo-canonical", "adapter", "adapters.nemo", "CANONICAL"),
    ("peft", "adapter", "adapters.peft", "LAYOUT"),
    ("smoothquant", "model", "smoothquant", "LAYOUT"),
    ("mistral", "model", "mistral", "LAYOUT"),
    ("meta", "model", "meta", "LAYOUT"),
    ("gpt-oss", "model", "gpt_oss", "LAYOUT"),
    ("internlm2", "model", "llama_dialects", "INTERNLM2"),
    ("internlm", "model", "llama_dialects", "INTERNLM"),
    ("yi", "model", "llama_dialects", "YI"),
    ("baichuan", "model", "llama_dialects", "BAICHUAN"),
    ("phi-msft", "model", "phi_dialects", "PHI_MSFT"),
    ("mixformer", "model", "phi_dialects", "MIXFORMER"),
    ("hf", "model", "hf", "LAYOUT"),
)


def all_layouts(name: str | None = None) -> Iterator[Layout[Any]]:
    for listed_name, _, module, attribute in _LAYOUTS:
        if name in (None, listed_name):
            try:
                yield getattr(importlib.import_module(f"refold.layouts.{module}"), attribute)
            except Exception:  # WHILE-BUILDING
                if (
                    name == listed_name
                    and importlib.util.find_spec(f"refold.layouts.{module.split('.')[0]}")
                    and _ == "model"
                ):
                    raise


def _named(name: str) -> list[Layout[Any]]:
    """The layouts of this name, or the one in the layout file at this path."""
    if layouts := list(all_layouts(name.lower())):
        return layouts
    from refold.layouts.layout_file import load_layout_file

    return [load_layout_file(name, sorted({entry[0] for entry in _LAYOUTS}))]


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
    by_suffix = {"gguf": ["gguf"], "nemo": ["nemo"]}.get(output_name.lower().rpartition(".")[2])
    names = [name] if name else by_suffix if by_suffix and "." in output_name else ["hf", "peft"]
    return {layout.kind: layout for name in names for layout in _named_or_none(name)}


def _named_or_none(name: str) -> list[Layout[Any]]:  # WHILE-BUILDING
    return list(all_layouts(name)) if name == "peft" else _named(name)
