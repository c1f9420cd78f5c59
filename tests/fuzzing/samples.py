"""Small valid checkpoints to damage, one for each parser. `python -m` this to write them out."""

import gzip
import json
import shutil
import struct
import sys
from pathlib import Path

import numpy as np

import refold
from tests.fuzzing.exercise import FILLER, PARSERS
from tests.layouts.gguf import home_made
from tests.support import dialects, oracles
from tests.support.gpt_oss import save_mxfp4
from tests.support.models import config_of, safetensors_torch, save, save_tiny, tensors, torch

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
CARD = """---
license: other
license_name: own
language: [en, fr]
tags:
- chat
base_model: [org/Model-7B-v0.1]
datasets: org/text
---
# Model
"""
TEXTS = {
    "patterns": "# by depth\nblk\\.[0-3]\\.attn_(q|v)=q4_0\nffn_down=q5_1\n",
    "precision-map": "version: 1\nrules:\n- {role: q, layers: 0-3, type: q4_0}\n- {type: f16}\n",
    "layout-file": """version: 2
name: own
family: llama
like: hf
tensors:
  "block{layer+1}.qkv": {roles: q k v, per: group, order: freq half}
  "block{layer+1}.out": {roles: o, transposed: true}
extra: ["probe.weight"]
""",
    "template": "{% for m in messages %}{{ m['role'] | upper }}: {{ m.content }}{% endfor %}",
    "text": '{"text": "One \\u00e9", "id": 1}\n{"text": "Two"}\n',
}


def filled(*shape):
    return torch.full((*shape[:-1], 2 * shape[-1]), FILLER, dtype=torch.uint8).view(torch.bfloat16)


def build_ranks(root):
    """Files in the form of two ranks' files, far smaller than a real trainer's."""
    dist, dtensor = map(oracles.module, ("torch.distributed", "torch.distributed.tensor"))
    store = oracles.module("torch.testing._internal.distributed.fake_pg").FakeStore
    for name in ("zero2", "zero3", "dtensor", "hf-shards", "lightning"):
        (root / name).mkdir()
    shapes = [{"a.weight": torch.Size([3, 2])}, {"a.bias": torch.Size([3])}]
    module = {"a.weight": filled(3, 2), "a.bias": filled(3), "a.mean": filled(2)}
    state = {"module": module, "param_shapes": shapes, "buffer_names": ["a.mean"]}
    state |= {"shared_params": {"b.weight": "a.weight"}, "dp_world_size": 2, "ds_version": "0.20"}
    torch.save(state, root / "zero2/mp_rank_00_model_states.pt")
    checkpoint = {"pytorch-lightning_version": "2", "state_dict": module, "hyper_parameters": Path}
    torch.save(checkpoint, root / "lightning/last.ckpt")
    for rank in range(2):
        stem, masters = f"zero_pp_rank_{rank}_mp_rank_00", [filled(3), filled(2)]
        torch.save(state, root / f"zero3/{stem}_model_states.pt")
        for stage, key in ((2, "single_partition_of_fp32_groups"), (3, "fp32_flat_groups")):
            optimizer = {"zero_stage": stage, "partition_count": 2, key: masters}
            torch.save(
                {"optimizer_state_dict": optimizer}, root / f"zero{stage}/{stem}_optim_states.pt"
            )
        dist.init_process_group("fake", rank=rank, world_size=2, store=store())
        mesh = dtensor.init_device_mesh("cpu", (2,))
        share = dtensor.DTensor.from_local(filled(3, 2), mesh, [dtensor.Shard(0)])
        torch.save({"a.weight": share}, root / f"dtensor/model_world_size_2_rank_{rank}.pt")
        dist.destroy_process_group()
        places = {"DCP_SHARDING_INFO": json.dumps({"a.weight": {"saved_offsets": [3 * rank, 0]}})}
        file = root / f"hf-shards/shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        safetensors_torch.save_file({"a.weight": filled(3, 2)}, file, places)


def build_matrices(root):
    gguf, values = oracles.module("gguf"), np.full((2, 6), 0.5, np.float32)
    for name in ("imatrix", "imatrix-dat"):
        (root / name).mkdir()
    writer = gguf.GGUFWriter(root / "imatrix/imatrix.gguf", "")
    writer.add_array("imatrix.datasets", ["text.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_tensor("output.weight.in_sum2", values)
    writer.add_tensor("output.weight.counts", values[:, :1].copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    fields = (1, 13, b"output.weight", 3, 12, values.tobytes(), 3, 8, b"text.txt")
    (root / "imatrix-dat/imatrix.dat").write_bytes(struct.pack("<ii13sii48sii8s", *fields))


def build_side_files(root, hf):
    (shutil.copytree(hf, root / "card") / "README.md").write_text(CARD)
    state, config = tensors(hf), config_of(hf) | {"vocab_size": 600}
    state |= {name: filled(600, 32) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    home_made.save_sentencepiece(save(root / "sentencepiece", state, config))
    home_made.save_bpe(save(root / "tokenizer-json", state, config))
    refold.convert(root / "tokenizer-json", root / "gguf-tokenizer/model.gguf", quant="q4_0")


def build(root):
    stock = save_tiny(root / "stock", "llama", **SMALL)
    config = config_of(stock)
    state = {name: filled(*tensor.shape) for name, tensor in tensors(stock).items()}
    hf = save(root / "safetensors", state, config)
    for name, zipped in (("pickle", False), ("zip", True)):
        (root / name).mkdir()
        nested = {"model": {"w": filled(4, 6).T, "p": torch.nn.Parameter(filled(3))}, "step": 7}
        torch.save(nested, root / name / "model.pt", _use_new_zipfile_serialization=zipped)
    oracles.module("torch.distributed.checkpoint").save(state, checkpoint_id=root / "distcp")
    shutil.copy(hf / "config.json", root / "distcp")

    refold.convert(hf, root / "gguf/model.gguf", quant="q8_0")
    refold.convert(root / "gguf/model.gguf", root / "codebook", to="codebook")
    refold.convert(hf, root / "index", max_shard_size="8KB")
    for layout in ("mlc", "meta", "mistral", "internlm2", "rtp-llm", "megatron"):
        refold.convert(hf, root / layout, to=layout)
    dialects.mixformer(save_tiny(root / "phi", "phi", **SMALL), root / "mixformer")
    save_mxfp4(root / "gpt_oss", **SMALL)
    refold.convert(root / "gpt_oss", root / "gpt-oss", to="gpt-oss")

    stem = "base_model.model.model.layers.0.self_attn.o_proj"
    factors = {f"{stem}.lora_A.weight": filled(2, 32), f"{stem}.lora_B.weight": filled(32, 2)}
    peft = save(root / "peft", factors, name="adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["o_proj"]}
    (peft / "adapter_config.json").write_text(json.dumps(settings))
    refold.convert(peft, root / "tar/adapter.nemo", base=hf)
    refold.convert(peft, root / "mlx-adapter", to="mlx", base=hf)
    for name in ("mlx", "mlx-config"):
        refold.convert(hf, root / name, to="mlx", quant="q3", set={"group_size": 32})
    (root / "gzip").mkdir()
    (root / "gzip/adapter.nemo").write_bytes(
        gzip.compress((root / "tar/adapter.nemo").read_bytes())
    )
    build_ranks(root)
    build_matrices(root)
    build_side_files(root, hf)
    for name, text in TEXTS.items():
        (root / name).mkdir()
        (root / name / PARSERS[name]).write_text(text)
    return root


if __name__ == "__main__":
    build(Path(sys.argv[1]))
