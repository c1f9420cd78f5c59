"""Writes docs/support.md from the layouts' tables: `python -m tests.manual.support_table`."""

from refold.families import all_families
from refold.pipeline.registry import all_layouts
from tests.support.oracles import ROOT

PAGE = ROOT / "docs/support.md"

_STOCK = (
    "cohere gemma gemma2 gemma3_text gpt_oss llama mistral mixtral phi phi3 qwen2 qwen3 qwen3_moe"
)
_MEGATRON = "llama mistral qwen2 qwen3 mixtral qwen3_moe gpt_oss"
_MLC = "gemma gemma2 llama mistral phi phi3 qwen2 qwen3"
_RTP = "cohere gemma llama mistral phi3 qwen2 qwen3"
# layout: (families that its own loader ran, families checked against a stand-in, by what)
EVIDENCE = {
    "hf": (_STOCK, "", "transformers' logits"),
    "gguf": (_STOCK, "", "llama.cpp's logits, and its converter's and quantizer's bytes"),
    "codebook": ("", "llama qwen3_moe", "its formulas in torch, against gguf-py's decoding"),
    "megatron": (
        _MEGATRON,
        "",
        "megatron-core's saver, loader and logits, with the local layer spec",
    ),
    "meta": ("llama", "", "the logits of Meta's `llama-models`"),
    "mlc": ("", _MLC, "TVM's readers and writer, and a published Phi-3 index"),
    "rtp-llm": ("", _RTP, "a NumPy forward pass, rank by rank, against transformers' logits"),
    "gpt-oss": ("", "gpt_oss", "the release's names and config keys, and transformers' logits"),
    "torchtitan": ("", "llama qwen3 qwen3_moe", "the export of torchtitan's own models"),
    "mistral": (
        "",
        "mistral",
        "files made with torch, a real params.json, and transformers' logits",
    ),
    **dict.fromkeys(
        ("baichuan", "internlm", "internlm2", "smoothquant", "yi"),
        ("", "llama", "files made with torch, and transformers' logits"),
    ),
    **dict.fromkeys(
        ("mixformer", "phi-msft"), ("", "phi", "files made with torch, and transformers' logits")
    ),
}

TEXT = """\
# Support table

Which family each layout of models can hold. Every layout is read and written, except `smoothquant`
and `torchtitan`, which are only read. `deepspeed` and `verl` hold whatever `hf` does.
A model may still be refused for a fact that the layout cannot state, such as
grouped-query heads in `baichuan`. Any other architecture can be inspected, compared by name,
resharded, cast, decoded and merged, in `hf` and in `gguf`.

- **●** The layout's own loader or model code has run refold's output, and agrees.
- **◐** Checked against a stand-in, because that code is not run here.
- **○** Follows from the same tables, and only refold has checked it.

{table}

| Layout | Checked against |
|---|---|
{evidence}

Layouts of adapters have [a table of their own](adapters.md).
`python -m tests.manual.support_table` writes this page from the layouts' tables.
"""


def model_layouts():
    layouts = (layout for layout in all_layouts() if layout.kind == "model")
    return sorted(layouts, key=lambda layout: list(EVIDENCE).index(layout.name))


def mark(layout, family):
    run, stood_in, _ = EVIDENCE[layout.name]
    if not layout.holds(family) or not (layout.writable or family.name in stood_in.split()):
        return ""
    return "●" if family.name in run.split() else "◐" if family.name in stood_in.split() else "○"


def page():
    families = [family for _, family in sorted(all_families().items())]
    rows = [["", *(family.name for family in families)], ["---", *(":-:" for _ in families)]]
    rows += [[f"`{each.name}`", *(mark(each, f) for f in families)] for each in model_layouts()]
    by_evidence = {}
    for name, (_, _, how) in EVIDENCE.items():
        by_evidence.setdefault(how, []).append(f"`{name}`")
    return TEXT.format(
        table="\n".join(f"| {' | '.join(row)} |" for row in rows),
        evidence="\n".join(f"| {', '.join(names)} | {how} |" for how, names in by_evidence.items()),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
