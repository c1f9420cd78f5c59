"""GPT-OSS decoding, the memory bounds, dialects, and the time to answer and to plan."""

import json
import subprocess
import sys

from benchmarks import inputs
from benchmarks.measure import copy_floor, output, python, refold, remove, row
from tests.support.sparse import write_sparse

GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_local_experts": 32,
    "vocab_size": 4096,  # the real one would be mostly a copy of the embedding
    "quantization_config": {"quant_method": "mxfp4"},
}
LOAD_AND_SAVE = """
import sys, transformers
decode = transformers.Mxfp4Config(dequantize=True)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=decode)
model.save_pretrained(sys.argv[2])
"""
TRANSPOSED = """
import sys, torch
torch.save({"w": torch.ones(32768, 32768, dtype=torch.bfloat16).T}, sys.argv[1])
"""


def gpt_oss(layers):
    """The 20b's layers."""
    width, experts = 2880, 32
    layer = {
        "input_layernorm.weight": ("BF16", (width,)),
        "post_attention_layernorm.weight": ("BF16", (width,)),
        "self_attn.sinks": ("BF16", (64,)),
    }
    linear = {"q": (4096, width), "k": (512, width), "v": (512, width), "o": (width, 4096)}
    modules = {f"self_attn.{name}_proj": shape for name, shape in linear.items()}
    for name, shape in (modules | {"mlp.router": (experts, width)}).items():
        layer |= {f"{name}.weight": ("BF16", shape), f"{name}.bias": ("BF16", shape[:1])}
    for name, rows in (("gate_up_proj", 2 * width), ("down_proj", width)):
        layer[f"mlp.experts.{name}_blocks"] = ("U8", (experts, rows, 90, 16), 0, 256)
        layer[f"mlp.experts.{name}_scales"] = ("U8", (experts, rows, 90), 118, 124)
        layer[f"mlp.experts.{name}_bias"] = ("BF16", (experts, rows))
    table = ("BF16", (GPT_OSS["vocab_size"], width))
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    tensors["model.norm.weight"] = ("BF16", (width,))
    for i in range(layers):
        tensors |= {f"model.layers.{i}.{name}": spec for name, spec in layer.items()}
    config = GPT_OSS | {"num_hidden_layers": layers}
    return inputs.cached(f"gpt-oss-{layers}", lambda to: inputs.write_random(to, tensors, config))


def sparse_moe(layers):
    """A Qwen3-MoE of 10 GB and 999 tensors a layer, with holes for data."""
    hidden, inner, experts = 4096, 1248, 330
    config = {"model_type": "qwen3_moe", "hidden_size": hidden, "moe_intermediate_size": inner}
    config |= {"num_experts": experts, "num_hidden_layers": layers, "tie_word_embeddings": True}
    layer = {f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{x}_norm": (128,) for x in "qk"} | {"mlp.gate": (experts, hidden)}
    layer |= {f"self_attn.{x}_proj": (hidden if x in "qo" else 512, hidden) for x in "qkvo"}
    for expert in range(experts):
        layer |= {f"mlp.experts.{expert}.{x}_proj": (inner, hidden) for x in ("gate", "up")}
        layer[f"mlp.experts.{expert}.down_proj"] = (hidden, inner)
    shards = [{f"layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(layers)]
    shards.append({"embed_tokens": (151936, hidden), "norm": (hidden,)})

    def build(folder):
        folder.mkdir()
        places = {}
        for number, shard in enumerate(shards):
            specs = {f"model.{name}.weight": ("BF16", shape) for name, shape in shard.items()}
            write_sparse(folder / f"{number}.safetensors", specs)
            places |= dict.fromkeys(specs, f"{number}.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        (folder / "config.json").write_text(json.dumps(config))

    return inputs.cached(f"sparse-moe-{layers}", build)


def decoding():
    source, out = gpt_oss(4), output("out")
    split = refold("convert", source, out, "--experts", "split")
    fused = refold("convert", source, out, "--dtype", "bf16")
    floor = copy_floor(out)
    job = "GPT-OSS, 4 layers, MXFP4 to"
    yield row(f"{job} fused BF16", fused, "`cp` of the output", floor, at_most=1.5)
    yield row(f"{job} per-expert BF16", split, "`cp` of the output", floor, at_most=1.5)
    peer = python(LOAD_AND_SAVE, source, out, writes=out)
    yield row(f"{job} fused BF16", fused, "transformers", peer)
    cost = refold("convert", gpt_oss(1), out, "--dtype", "bf16", runs=1)
    yield row("GPT-OSS, 1 of the same layers, to fused BF16", cost)
    remove(out)


def transposing():
    def build(file):
        subprocess.run([sys.executable, "-c", TRANSPOSED, file], check=True)

    out = output("out")
    cost = refold("convert", inputs.cached("transposed.pt", build), out)
    yield row("One 2 GB tensor, transposed", cost, "`cp` of the output", copy_floor(out))


def dialects():
    for layout in ("internlm2", "meta"):
        source, out = output(layout), output("out")
        refold("convert", inputs.llama_1b(), source, "--to", layout, runs=1)
        cost = refold("convert", source, out)
        yield row(
            f"Llama 1B, `{layout}` to `hf`",
            cost,
            "`cp` of the output",
            copy_floor(out),
            at_most=1.5,
        )
        remove(source)


def planning():
    yield row("`inspect`, Llama 1B", refold("inspect", inputs.llama_1b(), runs=5), seconds=0.5)
    for layers in (25, 100):
        cost = refold("convert", str(sparse_moe(layers)), output("out"), "--dry-run", runs=1)
        yield row(f"Planning {layers * 999 + 2:,} tensors, {layers / 100:g} TB", cost, seconds=10)


def run():
    for part in (decoding, transposing, dialects, planning):
        yield from part()
