"""`torchtitan`: a distributed checkpoint under torchtitan's own names, which states no config."""

import re
from dataclasses import replace
from itertools import product

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers import distcp
from refold.containers.selection import Selection
from refold.containers.weight_set import WeightSource
from refold.layouts.common import hf_folder
from refold.layouts.common.hf_model import describe_hf_model, read_hf_model
from refold.layouts.common.layout import Checkpoint, Layout
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import assemble, best_table
from refold.model.mapping.table import Row, Table, as_row, interleaved, join, only, stack
from refold.model.model import Model, Origin
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import F32
from refold.tensors.tensor import Tensor

_COMMON: Table = {
    "tok_embeddings": "embed",
    "layers.{layer}.attention_norm": "attn_norm",
    "layers.{layer}.attention.q_norm": "q_norm",
    "layers.{layer}.attention.k_norm": "k_norm",
    "layers.{layer}.attention.wo": "o",
    "layers.{layer}.ffn_norm": "mlp_norm",
    "layers.{layer}.feed_forward.w2": "down",
    "norm": "final_norm",
}
# Each of these has the spelling of torchtitan 0.4, then those of 0.3 and of 0.2.
_ATTENTION: tuple[Table, ...] = (
    {"layers.{layer}.attention.qkv_linear.wqkv": join("q k v", per="group")},
    {
        "layers.{layer}.attention.qkv_linear.wq": "q",
        "layers.{layer}.attention.qkv_linear.wk": "k",
        "layers.{layer}.attention.qkv_linear.wv": "v",
    },
    {
        "layers.{layer}.attention.wq": "q",
        "layers.{layer}.attention.wk": "k",
        "layers.{layer}.attention.wv": "v",
    },
)
_SEPARATE_MLP: Table = {
    "layers.{layer}.feed_forward.w1": "gate",
    "layers.{layer}.feed_forward.w3": "up",
}
_FEED_FORWARD: tuple[Table, ...] = (
    {
        "layers.{layer}.feed_forward.w13": join("gate up"),
        "layers.{layer}.feed_forward.router.gate": "router",
        "layers.{layer}.feed_forward.routed_experts.w13": stack(join("expert_gate expert_up")),
        "layers.{layer}.feed_forward.routed_experts.w2": stack("expert_down"),
    },
    {
        **_SEPARATE_MLP,
        "layers.{layer}.moe.router.gate": "router",
        "layers.{layer}.moe.routed_experts.inner_experts.w1_EFD{|}": stack("expert_gate"),
        "layers.{layer}.moe.routed_experts.inner_experts.w3_EFD{|}": stack("expert_up"),
        "layers.{layer}.moe.routed_experts.inner_experts.w2_EDF{|}": stack("expert_down"),
    },
    {
        **_SEPARATE_MLP,
        "layers.{layer}.moe.router.gate": "router",
        "layers.{layer}.moe.experts.w1{|}": stack("expert_gate"),
        "layers.{layer}.moe.experts.w3{|}": stack("expert_up"),
        "layers.{layer}.moe.experts.w2{|}": stack("expert_down"),
    },
)
# Its families, and whether it keeps the rotary pairs of each side by side, as Meta does.
_IS_INTERLEAVED = {"llama": True, "qwen3": False, "qwen3_moe": False}
_DERIVED = ("freqs_cis", "rope_cache", "tokens_per_expert")
_BALANCING = ("expert_bias", "expert_bias_E")
_STEP = re.compile(r"step-(\d{1,12})/")


class Torchtitan(Layout[Model]):
    name = "torchtitan"
    summary = "torchtitan's Llama 3, Qwen3 and Qwen3-MoE, with the config from --base"
    writable = False

    def holds(self, family: Family) -> bool:
        return family.name in _IS_INTERLEAVED

    def detect(self, source: Source) -> str | None:
        step = source.once(_step)
        if not distcp.is_distributed(step.folder) or hf_folder.config_of(step) is not None:
            return None
        if step.file and not step.file.endswith((distcp.DATA_SUFFIX, distcp.METADATA)):
            return None
        names = step.once(distcp.open_distributed).names
        has_both = all(
            any(name.endswith(end) for name in names)
            for end in ("tok_embeddings.weight", "attention.wo.weight")
        )
        return f"{step.folder.name} has torchtitan's names" if has_both else None

    def open(self, source: Source, job: Job) -> Checkpoint:
        return hf_folder.open_folder(source.once(_step), job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        model = describe_hf_model(checkpoint.source, checkpoint.config, job)
        if not model.config:
            text = "torchtitan saves no config, so the tensors keep its names. For transformers' "
            job.notes.add("warning", text + "names, give the model's HF folder with --base.")
            return read_hf_model(checkpoint, job)
        if not model.family or not self.holds(model.family):
            raise RefoldError(
                f"refold reads torchtitan's Llama 3, Qwen3 and Qwen3-MoE, and the config is that "
                f"of a {model.config.get('model_type')!s:.60} model."
            )
        [saved] = hf_folder.without_training_state(checkpoint, job)
        stored = {}
        for name, tensor in saved.items():
            if name.rpartition(".")[2] in _DERIVED:
                job.notes.add("info", "Left out as training state", name)
            elif name.rpartition(".")[2] in _BALANCING:
                _leave_bias_out(name, tensor, job)
            else:
                stored[name] = _gate_over_up(tensor) if ".w13." in name else tensor
        tables = _tables(model.family)
        head = "output" if "output.weight" in stored else "lm_head"  # as 0.2 calls it
        table = {**tables[best_table(model, tables, stored)], head: "head"}
        return assemble(replace(model, origin=Origin(self.name)), table, [stored])


def _leave_bias_out(name: str, bias: Tensor, job: Job) -> None:
    """transformers has no place for it. One that is the same for every expert changes no choice."""
    if not job.reads_values:
        job.notes.add("open", "A router's balancing bias is refused unless it is constant.")
    elif np.unique(bias.array(F32.dtype)).size > 1:
        text = (
            "Without the routers' balancing bias, for which transformers has no place, other "
            "experts are chosen than in training. torchtitan's own export leaves it out, and so "
            "does --drop '*.expert_bias*'"
        )
        job.notes.refuse("expert_bias", text, name)
    else:
        job.notes.add("info", "Left out a balancing bias that favours no expert", name)


def _step(source: Source) -> Source:
    """Return the last complete step of a run, or else the source itself."""
    folder = source.folder
    steps = [match for match in map(_STEP.fullmatch, folder.names()) if match]
    complete = [step for step in steps if folder.has(step[0] + distcp.METADATA)]
    if source.file or not complete or folder.has(hf_folder.CONFIG):
        return source
    selection = source.selection if isinstance(source, WeightSource) else Selection()
    last = max(complete, key=lambda step: int(step[1]))
    return WeightSource(folder.sub(last[0]), selection=selection)


def _gate_over_up(fused: Tensor) -> Tensor:
    """Return a tensor of [..., 2, inner, hidden] with that pair's rows one after the other."""
    if len(fused.shape) < 3:
        return fused
    *experts, pair, inner, hidden = fused.shape
    return ops.reshape(fused, (*experts, pair * inner, hidden))


def _tables(family: Family) -> list[Table]:
    is_paired = _IS_INTERLEAVED[family.name]

    def ordered(row: Row | str) -> Row | str:
        return interleaved(row) if is_paired and {"q", "k"} & set(as_row(row).roles) else row

    return [
        only({**_COMMON, **{n: ordered(row) for n, row in attention.items()}, **mlp}, family.roles)
        for attention, mlp in product(_ATTENTION, _FEED_FORWARD)
    ]


LAYOUT = Torchtitan()
