"""NeMo's own `load_adapters`, on a GPTModel of the megatron-core that it came with.

python -m tests.layouts.nemo.judge CASES.json

Each case has a `base` folder, an `archive`, its `tp` and the `tokens`. The logits are saved beside
the archive as `.npy`, or NeMo's complaint as `.txt`. Only `_Host` stands in for NeMo's code.
"""

import contextlib
import importlib.machinery
import json
import multiprocessing
import os
import sys
import types
import warnings
from pathlib import Path
from unittest.mock import MagicMock

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "WANDB_MODE": "disabled"}
warnings.simplefilter("ignore")
HOME = Path(__file__).resolve().parents[3] / ".oracles" / "nemo"
sys.path.insert(0, str(HOME))

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

_NLP = "nemo.collections.nlp"
_EAGER_PACKAGES = (  # each would import every model that NeMo has
    *(_NLP, f"{_NLP}.parts", f"{_NLP}.modules", f"{_NLP}.modules.common"),
    *(
        f"{_NLP}.modules.common.megatron",
        "nemo.collections.common",
        "nemo.collections.common.parts",
    ),
)
_UNUSED = (
    *(
        "wget",
        "onnx",
        "matplotlib",
        "matplotlib.axes",
        "matplotlib.pyplot",
        "zarr",
        "zarr.storage",
        "tensorstore",
    ),
    *(f"{_NLP}.parts.utils_funcs", f"{_NLP}.modules.common.megatron.transformer"),
    *("nemo.utils.callbacks.dist_ckpt_io", "nemo.core.classes.mixins.hf_io_mixin"),
)


def import_nemo():
    """Return NeMo's mixin for adapters, with what needs a GPU or other packages left out."""
    for name in _EAGER_PACKAGES:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(HOME.joinpath(*name.split(".")))]
    for name in _UNUSED:
        spec = importlib.machinery.ModuleSpec(name, None)
        sys.modules[name] = MagicMock(HuggingFaceFileIO=type("Hub", (), {}), __spec__=spec)
    torch.cuda.current_device = lambda: "cpu"
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401  (before the stand-in below)
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    engine = types.SimpleNamespace(SplitAlongDim=None)
    sys.modules["megatron.core.extensions.transformer_engine"] = engine
    from nemo.collections.nlp.parts.mixins.nlp_adapter_mixins import NLPAdapterModelMixin

    return NLPAdapterModelMixin


class _Host(torch.nn.Module):
    """What MegatronGPTSFTModel gives the mixin."""

    mcore_gpt = True

    def __init__(self, cfg, model):
        from megatron.core import ModelParallelConfig

        super().__init__()
        self.cfg, self.model = cfg, model
        self.model_parallel_config = ModelParallelConfig(
            tensor_model_parallel_size=dist.get_world_size(), use_cpu_initialization=True
        )

    def summarize(self):
        return ""


def rank_state(weights, layers, groups):
    """Return this rank's share of a Llama's tensors, under megatron-core's names."""

    def share(name, axis=0):
        return weights[f"{name}.weight"].chunk(dist.get_world_size(), axis)[dist.get_rank()]

    state = {
        "embedding.word_embeddings": share("model.embed_tokens"),
        "output_layer": share("lm_head"),
        "decoder.final_layernorm": weights["model.norm.weight"],
    }
    for number in range(layers):
        at = f"model.layers.{number}."
        own = groups // dist.get_world_size()
        qkv = [share(f"{at}self_attn.{x}_proj").unflatten(0, (own, -1)) for x in "qkv"]
        mlp = [f"{at}mlp.{x}_proj" for x in ("gate", "up")]
        layer = {
            "input_layernorm": weights[f"{at}input_layernorm.weight"],
            "self_attention.linear_qkv": torch.cat(qkv, 1).flatten(0, 1),
            "self_attention.linear_proj": share(f"{at}self_attn.o_proj", 1),
            "pre_mlp_layernorm": weights[f"{at}post_attention_layernorm.weight"],
            "mlp.linear_fc1": torch.cat([share(n) for n in mlp if f"{n}.weight" in weights]),
            "mlp.linear_fc2": share(f"{at}mlp.down_proj", 1),
        }
        state |= {f"decoder.layers.{number}.{name}": tensor for name, tensor in layer.items()}
    return state


def restore_base(folder, mixin):
    """Return a Llama, or one whose MLP is a squared ReLU without a gate, as NeMo hosts it."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from omegaconf import OmegaConf

    stated = json.loads((folder / "config.json").read_text())
    gated = stated["hidden_act"] == "silu"
    sizes = {
        "num_layers": stated["num_hidden_layers"],
        "hidden_size": stated["hidden_size"],
        "ffn_hidden_size": stated["intermediate_size"],
        "num_attention_heads": stated["num_attention_heads"],
        "num_query_groups": stated["num_key_value_heads"],
        "kv_channels": stated["head_dim"],
        "tensor_model_parallel_size": dist.get_world_size(),
    }
    config = TransformerConfig(
        **sizes,
        normalization="RMSNorm",
        layernorm_epsilon=stated["rms_norm_eps"],
        add_bias_linear=False,
        gated_linear_unit=gated,
        activation_func=torch.nn.functional.silu if gated else lambda x: x.relu().square(),
        use_cpu_initialization=True,
    )
    spec, rope = get_gpt_layer_local_spec(), {"position_embedding_type": "rope"}
    model = GPTModel(config, spec, stated["vocab_size"], 256, parallel_output=False, **rope)
    weights = load_file(folder / "model.safetensors")
    state = rank_state(weights, sizes["num_layers"], sizes["num_query_groups"])
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name.removesuffix(".weight")])
    cfg = OmegaConf.create(sizes | {"megatron_amp_O2": False, "optim": {"name": "fused_adam"}})
    return type("Tuned", (mixin, _Host), {})(cfg, model)


def run_rank(rank, tp, cases, store, mixin):
    from megatron.core import parallel_state
    from nemo.utils import AppState

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=tp)
    parallel_state.initialize_model_parallel(tp)
    app = AppState()
    app.model_parallel_size = app.tensor_model_parallel_size = tp
    app.tensor_model_parallel_rank, app.data_parallel_rank = rank, 0
    app.pipeline_model_parallel_size, app.pipeline_model_parallel_rank = 1, 0
    for case in cases:
        tuned, archive = restore_base(Path(case["base"]), mixin), Path(case["archive"])
        try:
            tuned.load_adapters(str(archive))
        except (AssertionError, RuntimeError) as error:
            archive.with_suffix(".txt").write_text(repr(error))
            continue
        count = len(case["tokens"])
        mask = torch.ones(1, 1, count, count).triu(1).bool()
        with torch.no_grad():
            logits = tuned.eval().model(
                torch.tensor([case["tokens"]]), torch.arange(count)[None], mask
            )
        if not rank:
            np.save(archive.with_suffix(".npy"), logits.numpy())


def main(listing):
    cases, mixin = json.loads(listing.read_text()), import_nemo()
    fork = multiprocessing.get_context("fork")  # so that the imports are paid once
    for tp in sorted({case["tp"] for case in cases}):
        own, store = [case for case in cases if case["tp"] == tp], listing.with_name(f"store-{tp}")
        ranks = [fork.Process(target=run_rank, args=(n, tp, own, store, mixin)) for n in range(tp)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
