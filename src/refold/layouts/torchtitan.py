"""`torchtitan`: a distributed checkpoint under the names of torchtitan, which saves no config."""

import re
from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.catalog import family_of
from refold.containers import distcp
from refold.containers.documents import json_file
from refold.containers.output import OutputFile
from refold.containers.selection import Selection
from refold.containers.weight_set import WeightSource
from refold.layouts.common import hf_folder
from refold.layouts.common.hf_model import describe_hf_model, read_hf_model
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import assemble, disassemble, require_roles_only, table_among
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model, Origin
from refold.model.roles import BIAS
from refold.model.rows import only
from refold.model.spelling import Spelling
from refold.quantize.policy import TypePolicy
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import BF16, F32
from refold.tensors.tensor import Tensor
from refold.tokenizers.side_files import carried_files

_DERIVED = ("freqs_cis", "rope_cache", "tokens_per_expert")
_BALANCING = ("expert_bias", "expert_bias_E")
_STEP = re.compile(r"step-(\d{1,12})/")


class Torchtitan(Layout[Model]):
    name = "torchtitan"
    summary = "torchtitan's Llama 3, Qwen3 and Qwen3-MoE, whose runs need --base"
    flags = hf_folder.FLAGS
    containers = (hf_folder.DISTRIBUTED,)

    def holds(self, family: Family) -> bool:
        return bool(family.spellings(self.name))

    def spellings(self, family: Family) -> list[Spelling]:
        return [replace(s, rows=only(s.rows, family.roles)) for s in family.spellings(self.name)]

    def detect(self, source: Source) -> str | None:
        step = source.once(_step)
        if not distcp.is_distributed(step.folder):
            return None
        if (config := hf_folder.config_of(step)) is not None:  # InternLM 2 has such names too
            family = family_of(config)
            if not (family and self.holds(family)):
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
        return hf_folder.open_folder(source.once(_step), job.notes)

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
        [saved] = hf_folder.without_training_state(checkpoint, job.notes)
        stored = {}
        for name, tensor in saved.items():
            if name.rpartition(".")[2] in _DERIVED:
                job.notes.add("info", "Left out as training state", name)
            elif name.rpartition(".")[2] in _BALANCING:
                _leave_bias_out(name, tensor, job)
            else:
                stored[name] = _gate_over_up(tensor) if ".w13." in name else tensor
        table = table_among(model, model.family.spelling(self.name), stored)
        return assemble(replace(model, origin=Origin(self.name)), table, [stored])

    def write(self, content: Model, job: Job) -> Draft:
        """Draft what release 0.4 loads. The config beside it serves the way back."""
        family = require_roles_only(content, self.name)
        table = only(family.spelling(self.name).rows, family.roles)
        if biased := sorted({key.role for key in content.tensors if key.part == BIAS}):
            raise RefoldError(f"torchtitan's {family.name} has no bias on {listed(biased)}.")
        [entries] = disassemble(content.with_head(), table, self.name)
        policy = TypePolicy(content, job, self.name)
        tensors = {
            entry.name: _gate_beside_up(entry.name, policy.apply(entry)) for entry in entries
        }
        names = {"architectures": [family.architecture], "model_type": family.name}
        dtype = job.options.dtype or (BF16 if content.main_codec.quantized else content.dtype)
        config = ConfigMap(constants=names, carries_others=True).write(content)
        config = hf_folder.restate_types(config | {"torch_dtype": ""}, dtype)
        text = (
            "torchtitan reads no config.json, so choose the flavor that has these sizes and rope. "
        )
        job.notes.add("info", text + "Give this folder as its checkpointer's initial_load_path.")

        def files() -> list[OutputFile]:
            weights = hf_folder.distributed_files(tensors, job.options.max_shard_size)
            carried = carried_files(content, self.name, job)
            return [*weights, json_file(hf_folder.CONFIG, config), *carried]

        return Draft([tensors], files)


def _leave_bias_out(name: str, bias: Tensor, job: Job) -> None:
    """Drop the balancing bias, or refuse one that favours some experts. transformers has none."""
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


def _gate_beside_up(name: str, tensor: Tensor) -> Tensor:
    """Undo `_gate_over_up`, for a tensor that holds that pair."""
    if ".w13." not in name:
        return tensor
    *experts, rows, hidden = tensor.shape
    return ops.reshape(tensor, (*experts, 2, rows // 2, hidden))


LAYOUT = Torchtitan()
