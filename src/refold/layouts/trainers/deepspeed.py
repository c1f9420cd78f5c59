"""`deepspeed`: ZeRO's files for each rank, as the weights that `zero_to_fp32` makes of them."""

import re
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.shapes import checked_shape, trusting
from refold.containers.state_dict import flatten, is_lightning, out_of_lightning_module
from refold.containers.torch_reader import read_torch
from refold.containers.unpickler import Instance
from refold.containers.weight_set import WeightSet, WeightSource
from refold.layouts.common.trainer import WHOLE_MODELS, Gathered, Trainer, pointed_step, rank_files
from refold.layouts.trainers.zero_partitions import Shapes, from_cut_groups, from_cut_parameters
from refold.storage.folder import Folder
from refold.tensors.codec import F32, FLOATS
from refold.tensors.computed import Cast
from refold.tensors.tensor import Tensors

_LATEST = "latest"
_WHOLE_MODULE = "mp_rank_00_model_states.pt"  # of stages 0 to 2
_STAGE_3_MODULE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_RANK_FILE = re.compile(
    r"(?P<prefix>bf16_)?(zero_pp_rank_(?P<rank>\d{1,6})_?)?mp_rank_(?P<slice>\d+)_"
    r"(?P<kind>model|optim)_states\.pt"
)
_PIPELINE_OR_EXPERT_FILE = re.compile(r"(layer_\d+[-_]|expp_rank_).*_states\.pt")
_WHAT = "a checkpoint of DeepSpeed"


class DeepSpeed(Trainer):
    name = "deepspeed"
    summary = "DeepSpeed's ZeRO stages 0 to 3, with the F32 master weights"

    def gather(self, source: WeightSource, named: bool) -> Gathered | None:
        step = _step(source, named)
        if step is None:
            return None
        weights = _weights(step, module_only=source.file == _WHOLE_MODULE and not named)
        run = source.folder if step is not source.folder else _run_of(step)
        gathered = WeightSource(run, selection=source.selection, gathered=weights)
        return Gathered(self.name, gathered, f"{step.name} has the files of DeepSpeed's ranks")


def _step(source: WeightSource, named: bool) -> Folder | None:
    """Return the folder with the ranks' files."""
    folder = source.folder
    if source.file not in (None, _LATEST):
        return folder if _RANK_FILE.fullmatch(source.file or "") else None
    if not (named or source.file) and any(map(folder.has, WHOLE_MODELS)):
        return None
    steps = [name for name in folder.names() if re.fullmatch(r"global_step\d+/", name)]
    if _has_ranks(folder):
        return folder
    if folder.has(_LATEST) and (steps or named or folder.has("zero_to_fp32.py") or _is_tag(folder)):
        step = pointed_step(folder, _LATEST)
    elif len(steps) == 1:
        step = folder.sub(steps[0])
    else:
        return None
    return step if _has_ranks(step) else None


def _is_tag(folder: Folder) -> bool:
    tag = folder.open(_LATEST).head(256).decode(errors="replace").strip()
    return f"{tag}/" in folder.names()


def _has_ranks(folder: Folder) -> bool:
    return any(map(_RANK_FILE.fullmatch, folder.names()))


def _run_of(step: Folder) -> Folder:
    """Return the folder of the config and the tokenizer, which trainers save beside `latest`."""
    above = None if step.has("config.json") else step.above()
    return above if above and above.has(_LATEST) else step


def _weights(step: Folder, module_only: bool) -> WeightSet:
    files = list(filter(None, map(_RANK_FILE.fullmatch, step.names())))
    others = [file[0] for file in files if int(file["slice"])]
    if others := others or list(filter(_PIPELINE_OR_EXPERT_FILE.fullmatch, step.names())):
        raise _model_parallel(step, f"it has {others[0]}")
    first = _WHOLE_MODULE if step.has(_WHOLE_MODULE) else _STAGE_3_MODULE.format(0)
    optimizers = [file for file in files if file["kind"] == "optim"]
    if not step.has(first):
        is_stage_3 = any(file["kind"] == "model" for file in files)
        wanted = first if is_stage_3 else f"{_WHOLE_MODULE}, or in stage 3 {first}"
        raise RefoldError(
            f"{step.name}: rank 0's model state is missing ({wanted}). It has the names and shapes "
            "of the parameters. Gather the files of all ranks in one folder."
        )
    state = _read(step, first)
    with trusting(f"{step.name}/{first}", _WHAT):
        if state.get("mp_world_size", 1) != 1:
            raise _model_parallel(step, "its mp_world_size is above 1")
        if state.get("ds_autoep_layers") or state.get("autoep_layers"):
            raise _model_parallel(step, "it has AutoEP layers")
        weights = WeightSet(flatten(state["module"], step.name))
        has_masters = bool(state.get("param_shapes"))
        if has_masters and first == _WHOLE_MODULE and (module_only or not optimizers):
            weights.warnings.append(
                f"Read the weights in {first}. The F32 master weights are in the optimizer's "
                "files, which are read when the folder is given and has them."
            )
        elif has_masters or first != _WHOLE_MODULE:
            prefix = optimizers[0]["prefix"] or "" if optimizers else ""
            last = max((int(file["rank"] or 0) for file in files), default=0)
            weights = _consolidate(step, state, weights.tensors, prefix + _OPTIMIZER, last)
    if is_lightning(state):
        weights.tensors = out_of_lightning_module(weights.tensors, step.name)
    return weights


def _consolidate(step: Folder, state: Any, module: Tensors, template: str, last: int) -> WeightSet:
    """Return masters, frozen parameters and buffers in F32. `last` is the highest rank present."""
    count = state["dp_world_size"]
    files = rank_files(step, template, count)
    if last >= count:
        raise RefoldError(
            f"{step.name}: was saved by {count} ranks, and has a file of rank {last}. "
            "The files may come from different checkpoints."
        )
    listed_groups = state["param_shapes"]
    groups = list(
        map(_shapes, [listed_groups] if isinstance(listed_groups, dict) else listed_groups)
    )
    optimizers = [_optimizer(step, file) for file in files]
    if any(set(optimizer["partition_count"]) != {count} for optimizer in optimizers):
        raise RefoldError(
            f"{step.name}: its parameters are not cut among exactly its {count} ranks. The files "
            "come from different checkpoints, or from MiCS, which refold does not read."
        )
    if optimizers[0]["zero_stage"] == 3:
        shapes = {name: shape for group in groups for name, shape in group.items()}
        masters = [optimizer["fp32_flat_groups"] for optimizer in optimizers]
        if step.has("offloaded_tensors/"):
            raise RefoldError(
                f"{step.name}: refold does not read weights that are offloaded to NVMe."
            )
        whole = dict(from_cut_parameters(shapes, masters, step.name))
        whole |= _join_frozen(step, state, count)
        module = {name: t for name, t in module.items() if name in state["buffer_names"]} | whole
    else:
        masters = [optimizer["single_partition_of_fp32_groups"] for optimizer in optimizers]
        paddings = optimizers[0].get("param_alignment_paddings")
        # Frozen parameters are whole in the module's own state.
        module = module | dict(from_cut_groups(groups, masters, paddings, step.name))
    tensors = {
        str(name): Cast(t, F32, name) if t.codec in FLOATS and t.codec != F32 else t
        for name, t in module.items()
    }
    for name, original in (state.get("shared_params") or {}).items():
        if original in tensors:
            tensors[str(name)] = tensors[original]
    weights = WeightSet(
        {name: tensors[name] for name in (*state["module"], *tensors) if name in tensors}
    )
    weights.unsaved = [name for name in flatten(state["module"], step.name) if name not in tensors]
    return weights


def _optimizer(step: Folder, file: str) -> dict[str, Any]:
    """Return a rank's optimizer state, with a number for its stage and a count for each group."""
    with trusting(f"{step.name}/{file}", _WHAT):
        saved = dict(_read(step, file)["optimizer_state_dict"])
        stage, counts = saved.get("zero_stage"), saved["partition_count"]
        saved["zero_stage"] = stage.arguments[0] if isinstance(stage, Instance) else stage
        saved["partition_count"] = counts if isinstance(counts, list) else [counts]
    return saved


def _join_frozen(step: Folder, first: Any, count: int) -> Tensors:
    """Return stage 3's frozen parameters, of which each rank's model state has a share."""
    files = rank_files(step, _STAGE_3_MODULE, count)
    shapes = _shapes(first.get("frozen_param_shapes") or {})
    if not shapes:
        return {}
    ranks = []
    for file in files:
        state = _read(step, file)
        if state.get("global_steps") != first.get("global_steps"):
            raise RefoldError(f"{step.name}: {file} is of another step than rank 0's.")
        ranks.append(state["frozen_param_fragments"])
    return {
        name: tensor
        for name, shape in shapes.items()
        for _, tensor in from_cut_parameters(
            {name: shape}, [[rank[name]] for rank in ranks], step.name
        )
    }


def _shapes(saved: Any) -> Shapes:
    return {name: checked_shape(shape, f"{name:.200}") for name, shape in saved.items()}


def _read(step: Folder, file: str) -> Any:
    return read_torch(step.open(file), any_class=True)


def _model_parallel(step: Folder, evidence: str) -> RefoldError:
    return RefoldError(
        f"{step.name}: was saved with tensor, pipeline or expert parallelism ({evidence}), and "
        "refold reads only DeepSpeed's data parallelism. Export the model with its trainer."
    )


LAYOUT = DeepSpeed()
