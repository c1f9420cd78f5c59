"""Runs megatron-core and torch's savers in real processes, on CPUs, over gloo on loopback.

    python -m tests.layouts.megatron.cluster RANKS JOBS

JOBS is a file that holds a list of (function name, keywords). Every rank runs each in turn.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import multiprocessing.dummy
import os
import queue
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
warnings.simplefilter("ignore")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

FORK = multiprocessing.get_context("fork")


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def stub_cuda():
    """Nothing here changes a name, a shape or a number."""
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import grouped_gemm_util, moe_utils

    group_of = functools.cache(dist.new_group)  # each job asks for dozens, mostly the same
    parallel_state.create_group = lambda ranks, **_: group_of(tuple(ranks))
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None
    moe_utils.te_general_gemm = None  # left undefined without Transformer Engine
    filesystem_async._results_queue = queue.Queue()  # in place of a server process
    filesystem_async.mp = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)  # threads


def build(args):
    """This rank's virtual stages of the model that Megatron-LM's `args` describe."""
    from megatron.core import parallel_state
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    from tests.layouts.megatron.layer_specs import block_specs

    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    own = {field.name for field in dataclasses.fields(kind)}
    settings = {key: value for key, value in args.items() if key in own}
    config = kind(
        **{"transformer_impl": "local"}
        | settings
        | {
            "num_moe_experts": args["num_experts"],
            "layernorm_epsilon": args["norm_epsilon"],
            "layernorm_zero_centered_gamma": args.get("apply_layernorm_1p", False),
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu if args["swiglu"] else quick_gelu,
            "pipeline_dtype": args["params_dtype"],
            "use_cpu_initialization": True,
            "perform_initialization": False,
            "deterministic_mode": True,  # the delta net then runs in plain torch
        }
    )
    yarn = {"original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 0.0, "correction_range_round_to_int": True}
    if args["position_embedding_type"] == "yarn":
        config.yarn_rotary_scaling_factor = args["rotary_scaling_factor"]
        for key, default in yarn.items():
            setattr(config, f"yarn_{key}", args.get(f"yarn_{key}", default))
    virtual = config.virtual_pipeline_model_parallel_size
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        virtual,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        create_gloo_process_groups=False,
    )
    return [
        GPTModel(
            config,
            **block_specs(config, args, stage),
            vocab_size=args["padded_vocab_size"],
            max_sequence_length=args["max_position_embeddings"],
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            parallel_output=False,
            share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
            position_embedding_type=args["position_embedding_type"],
            rotary_base=args["rotary_base"],
            rotary_percent=args.get("rotary_percent", 1.0),
            rope_scaling=args["use_rope_scaling"],
            rope_scaling_factor=args.get("rope_scaling_factor", 8.0),
            seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
            vp_stage=stage,
        )
        .to(args["params_dtype"])
        .eval()
        for stage in (range(virtual) if virtual else [None])
    ]


def rank_file(step):
    from megatron.core import parallel_state as state

    name = f"mp_rank_{state.get_tensor_model_parallel_rank():02d}"
    if state.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{state.get_pipeline_model_parallel_rank():03d}"
    if state.get_expert_model_parallel_world_size() > 1:
        name += f"_{state.get_expert_model_parallel_rank():03d}"
    return step / name / "model_optim_rng.pt"


def by_stage(states):
    return {f"model{n if len(states) > 1 else ''}": state for n, state in enumerate(states)}


def save_sharded(state, step):
    from megatron.core import dist_checkpointing

    step.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(step))


def train(state, args, folder, prefix="", singleton=False):
    """`state` is of one rank. megatron-core itself cuts it up, and saves it in both formats."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.transformer.enums import AttnBackend

    def sharded(stages):
        each = (
            s.sharded_state_dict(prefix, (), {"singleton_local_shards": singleton}) for s in stages
        )
        return by_stage(list(each))

    parallel = ("parallel_size", "pipeline_stage", "moe_grouped_gemm")
    [whole] = build({key: value for key, value in args.items() if not key.endswith(parallel)})
    whole.load_state_dict(state)
    save_sharded(sharded([whole]), folder / "whole")
    stages = build(args)
    loaded = dist_checkpointing.load(sharded(stages), str(folder / "whole"))
    for key, stage in by_stage(stages).items():
        stage.load_state_dict({k.removeprefix(prefix): v for k, v in loaded[key].items()})
    run = {
        "args": argparse.Namespace(**args, attention_backend=AttnBackend.auto),
        "checkpoint_version": 3.0,
        "iteration": 20,
    }
    moments = dist_checkpointing.ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.decoder.final_layernorm.weight",
        torch.ones(3),
        (0, dist.get_rank(), dist.get_world_size()),
    )
    save_sharded(run | sharded(stages) | {"optimizer": moments}, folder / "torch_dist/iter_0000020")
    ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_expert_data_parallel_rank()
    if 0 in ranks:
        file = rank_file(folder / "torch/iter_0000020")
        file.parent.mkdir(parents=True, exist_ok=True)
        states = by_stage([stage.state_dict_for_save_checkpoint() for stage in stages])
        torch.save(run | states | {"optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}}, file)
        for kind in ("torch", "torch_dist"):
            (folder / kind / "latest_checkpointed_iteration.txt").write_text("20")


def forward(folder, tokens, result):
    """Each rank loads its own file, strictly, into the model that the file's `args` describe."""
    step = folder / (folder / "latest_checkpointed_iteration.txt").read_text()
    args = vars(torch.load(min(step.glob("*/*.pt")), weights_only=True)["args"])
    [model] = build(args)
    model.load_state_dict(torch.load(rank_file(step), weights_only=True)["model"])
    save_logits(model, args, tokens, result)


def resume(folder, sizes, tokens, result):
    """The ranks load a `torch_dist` at these parallel sizes, run it, and save it again."""
    from megatron.core import dist_checkpointing

    step = str(folder / (folder / "latest_checkpointed_iteration.txt").read_text())
    common = dist_checkpointing.load_common_state_dict(step)
    args = vars(common["args"]) | {"expert_tensor_parallel_size": None} | sizes
    [model] = build(args)
    metadata = dist_checkpointing.load_content_metadata(preloaded_state_dict=common)

    def sharded():
        return {"model": model.sharded_state_dict(metadata=dict(metadata or {}))}

    model.load_state_dict(dist_checkpointing.load(sharded(), step, strict="raise_all")["model"])
    save_sharded(common | {"args": argparse.Namespace(**args)} | sharded(), result)
    save_logits(model, args, tokens, result / "logits.pt")


def save_logits(model, args, tokens, result):
    from megatron.core import parallel_state as state

    tokens = torch.tensor(tokens)
    model.mtp_process, model.config.mtp_num_layers = False, None  # they only add to the loss
    if not model.pre_process:
        hidden = torch.empty(tokens.shape[1], 1, args["hidden_size"])
        dist.recv(hidden, state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    with torch.no_grad():
        out = model(tokens, torch.arange(tokens.shape[1])[None], None)
    if not model.post_process:
        dist.send(out.contiguous(), state.get_pipeline_model_parallel_next_rank())
    elif dist.get_rank() == dist.get_world_size() - 1:
        torch.save(out, result)


def adapted(args, rank, prefix=""):
    """LoRA's factors as parallel linear layers, sharded as the trainers' adapters shard them."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.mlp import apply_swiglu_sharded_factory

    [model] = build(args)
    options = {"config": model.config, "init_method": None, "bias": False}
    metadata = {"dp_cp_group": model.pg_collection.dp_cp}
    for layer in model.decoder.layers:
        number = layer.layer_number - 1
        offsets = ((0, number, args["num_layers"]),)
        for name, module in layer.named_modules():
            if name.endswith(("linear_qkv", "linear_fc1")):
                first = ColumnParallelLinear(module.input_size, rank, **options)
            elif name.endswith(("linear_proj", "linear_fc2")):
                first = RowParallelLinear(
                    module.input_size, rank, input_is_parallel=True, skip_bias_add=True, **options
                )
            else:
                continue
            second = ColumnParallelLinear(rank, module.output_size, **options)
            for side, linear in (("linear_in", first), ("linear_out", second)):
                stem = f"{prefix}decoder.layers.{name}.adapter.{side}."
                for key, entry in linear.sharded_state_dict(stem, offsets, metadata).items():
                    if key.endswith("linear_fc1.adapter.linear_out.weight"):
                        entry = apply_swiglu_sharded_factory(entry, offsets)
                    yield f"{number}.{key.removeprefix(prefix)}", entry


def resave_adapter(step, args, rank, folder, prefix):
    """megatron-core loads an adapter across ranks, and saves it again under another prefix."""
    from megatron.core import dist_checkpointing

    loaded = dist_checkpointing.load(
        {"model": dict(adapted(args, rank))}, str(step), strict="raise_all"
    )
    entries = dict(adapted(args, rank, prefix))
    for key, entry in entries.items():
        entry.data = loaded["model"][key]
    save_sharded({"model": entries}, folder)


def torch_saver(state, folder, wrapping="bare", axis=0):
    """torch's own saver, with every tensor cut along one axis, as FSDP cuts the first."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shares = {name: distribute_tensor(t, mesh, [Shard(axis)]) for name, t in state.items()}
    moments = {name: {"exp_avg": t, "step": torch.tensor(3.0)} for name, t in shares.items()}
    saved = {
        "bare": shares | {"optimizer": {"state": moments}},
        "model": {"model": shares, "optimizer": {"state": moments}, "step": 3},
        "app": {"app": {"model": shares, "optim": {"state": moments}}},
    }[wrapping]
    dcp.save(saved, checkpoint_id=folder)


def work(rank, ranks, file):
    store = dist.FileStore(f"{file}.store", ranks)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=3)
    )
    stub_cuda()
    for name, keywords in torch.load(file, weights_only=False):
        with contextlib.nullcontext() if name == "torch_saver" else OnTheCpu():
            globals()[name](**keywords)
        dist.barrier()


def main(ranks, file):
    import tests.layouts.megatron.layer_specs  # noqa: F401  (once, before the ranks are forked)

    gc.freeze()  # or each collection in a rank would copy the whole heap
    workers = [FORK.Process(target=work, args=(rank, ranks, file)) for rank in range(ranks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
