"""Runs megatron-core and torch's savers in real processes, on CPUs, over gloo on loopback.

    python -m tests.layouts.megatron.cluster RANKS JOBS

JOBS is a file that holds a list of (function name, keywords). Every rank runs each in turn.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
os.environ["HF_HUB_OFFLINE"] = "1"
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

FORK = multiprocessing.get_context("fork")
PARALLEL_SIZES = (
    *(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")),
    *("virtual_pipeline_model_parallel_size", "expert_tensor_parallel_size"),
)


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")) not in ("None", "meta"):
            kwargs["device"] = "cpu"
        if function is torch.device and args != ("meta",):
            return function("cpu")
        if function is torch.Tensor.to:
            args = ["cpu" if type(one) in (int, str, torch.device) else one for one in args]
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def stub_cuda():
    """Nothing here changes a name, a shape or a number."""
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    group_of = functools.cache(dist.new_group)  # each job asks for dozens, mostly the same
    parallel_state.create_group = lambda ranks, **_: group_of(tuple(ranks))
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.nvtx.range = lambda *_: contextlib.nullcontext()
    torch.cuda.synchronize = lambda *_: None
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


def start_groups(sizes):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        **{key: size for key, size in sizes.items() if key in PARALLEL_SIZES},
        create_gloo_process_groups=False,
    )


def ends_held(stage=None):
    from megatron.core import parallel_state

    return {
        "pre_process": parallel_state.is_pipeline_first_stage(False, stage),
        "post_process": parallel_state.is_pipeline_last_stage(False, stage),
    }


def build(args):
    """This rank's virtual stages of the model that Megatron-LM's `args` describe."""
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    from tests.layouts.megatron.layer_specs import block_specs, with_value_head

    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    own = {field.name for field in dataclasses.fields(kind)}
    settings = {key: value for key, value in args.items() if key in own}
    has_indexer = args.get("experimental_attention_variant") == "dsa"
    flags = {
        "swiglu": torch.nn.functional.silu,
        "quick_geglu": quick_gelu,
        "squared_relu": squared_relu,
    }
    config = kind(
        **{"transformer_impl": "local", "moe_token_dispatcher_type": "allgather"}
        | settings
        | {
            "num_moe_experts": args["num_experts"],
            "layernorm_epsilon": args["norm_epsilon"],
            "layernorm_zero_centered_gamma": args.get("apply_layernorm_1p", False),
            "gated_linear_unit": not args.get("squared_relu"),
            "activation_func": next(function for flag, function in flags.items() if args.get(flag)),
            "pipeline_dtype": args["params_dtype"],
            "sequence_parallel": has_indexer and args.get("tensor_model_parallel_size", 1) > 1,
            "dsa_kernel_backend": "none",
            "gdn_kernel_backend": "torch",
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
    start_groups(vars(config))
    if pattern := args.get("hybrid_layer_pattern"):
        kind, own = HybridModel, lambda _: {"hybrid_layer_pattern": pattern}
    else:
        scaling = {
            "rope_scaling": args["use_rope_scaling"],
            "rope_scaling_factor": args.get("rope_scaling_factor", 8.0),
        }
        kind, own = GPTModel, lambda stage: block_specs(config, args, stage) | scaling
    stages = [
        kind(
            config,
            **own(stage),
            vocab_size=args["padded_vocab_size"],
            max_sequence_length=args["max_position_embeddings"],
            **ends_held(stage),
            parallel_output=False,
            share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
            position_embedding_type=args["position_embedding_type"],
            rotary_base=args.get("rotary_base"),
            rotary_percent=args.get("rotary_percent", 1.0),
            seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
            vp_stage=stage,
        )
        for stage in (range(virtual) if virtual else [None])
    ]
    return [with_value_head(stage, args).to(args["params_dtype"]).eval() for stage in stages]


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


def load_strictly(model, wanted, step):
    """Nothing may be absent or left over, but an empty record that only 0.16 and older ask for."""
    from megatron.core import dist_checkpointing

    loaded, left_over, absent = dist_checkpointing.load(wanted, str(step), strict="return_all")
    older = ".transformer_layer.self_attention.core_attention._extra_state"
    left_over = [key for key in left_over if not key.endswith(older)]
    assert not (absent or left_over), f"absent: {absent}; left over: {left_over}"
    model.load_state_dict(loaded["model"])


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

    load_strictly(model, sharded(), step)
    save_sharded(common | {"args": argparse.Namespace(**args)} | sharded(), result)
    save_logits(model, args, tokens, result / "logits.pt")


def through_bridge(source, sizes, result, ours=None):
    """Megatron-Bridge imports an HF folder and saves it. Loading `ours` must change nothing."""
    from tests.layouts.megatron import bridge

    start_groups(sizes)
    model, config = bridge.build(source, sizes, ends_held())
    save_sharded({"model": model.sharded_state_dict()}, result)
    if dist.get_rank() == 0:
        (result / "run_config.yaml").write_text(bridge.run_config(model=config))
    if ours:
        theirs = {name: t.clone() for name, t in model.state_dict().items() if t is not None}
        for tensor in filter(torch.is_tensor, model.state_dict().values()):
            tensor.fill_(3)
        load_strictly(model, {"model": model.sharded_state_dict()}, ours / "release")
        state = model.state_dict()
        others = [name for name, tensor in theirs.items() if not torch.equal(state[name], tensor)]
        assert not others, others


def adapt_in_bridge(source, sizes, lora, tokens, result, ours=None):
    """Megatron-Bridge adds LoRA, or loads `ours`. It saves the adapter, and runs it."""
    from megatron.core import dist_checkpointing

    from tests.layouts.megatron import bridge

    start_groups(sizes)
    model, config = bridge.build(source, sizes, ends_held())
    peft = bridge.add_lora(model, lora)

    def factors():
        return {"model": {k: v for k, v in model.sharded_state_dict().items() if ".adapter." in k}}

    if ours:
        loaded = dist_checkpointing.load(factors(), str(ours), strict="raise_all")
        assert not model.load_state_dict(loaded["model"], strict=False).unexpected_keys
    save_sharded(factors(), result / "adapter")
    if tokens:
        model.output_layer.gather_output = True
        save_logits(model.eval(), {}, tokens, result / "logits.pt")
    if dist.get_rank() == 0:
        (result / "adapter/run_config.yaml").write_text(bridge.run_config(model=config, peft=peft))


def map_in_bridge(package, kind, file, result):
    """Megatron-Bridge says which HF tensors each one of a rank's file is made of."""
    from tests.layouts.megatron import bridge

    if dist.get_rank() == 0:
        names = torch.load(file, weights_only=False)["model"]
        torch.save(bridge.list_mappings(package, kind, names), result)


def parse_flags(flags, result):
    """Megatron-LM's own parser reads a launch line."""
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    if dist.get_rank() == 0:
        each = {name: vars(parser.parse_args(line)) for name, line in flags.items()}
        plain = (bool, int, float, str, list, tuple)
        torch.save(
            {n: {k: v for k, v in args.items() if type(v) in plain} for n, args in each.items()},
            result,
        )


def save_logits(model, args, tokens, result):
    from megatron.core import parallel_state as state

    tokens = torch.tensor(tokens)
    model.mtp_process, model.config.mtp_num_layers = False, None  # they only add to the loss
    if not model.pre_process:
        ranks = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
        streams = args.get("mhc_num_residual_streams", 1)
        hidden = torch.empty(tokens.shape[1] // ranks, 1, streams * args["hidden_size"])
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
        for key in [key for key in os.environ if key.startswith("NVTE_")]:
            del os.environ[key]  # each model sets its own, and refuses those of the last
        try:
            with contextlib.nullcontext() if name == "torch_saver" else OnTheCpu():
                globals()[name](**keywords)
        except BaseException:  # as the errors of torch's loader are
            job = keywords.get("result") or keywords.get("folder")
            with contextlib.suppress(FileExistsError), open(f"{file}.error", "x") as first:
                first.write(f"{name} failed for {job}:\n{traceback.format_exc(-5)[-4000:]}")
            sys.exit(1)
        dist.barrier()


def main(ranks, file):
    importlib.import_module("tests.layouts.megatron.layer_specs")  # once, before the ranks fork
    if any("bridge" in name for name, _ in torch.load(file, weights_only=False)):
        importlib.import_module("tests.layouts.megatron.bridge")
    gc.freeze()  # or each collection in a rank would copy the whole heap
    workers = [FORK.Process(target=work, args=(rank, ranks, file)) for rank in range(ranks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
