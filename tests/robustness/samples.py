"""Small valid checkpoints to damage, one for each parser. `python -m` this to write them out."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import refold
from tests.robustness.exercise import FILLER
from tests.support import dialects, oracles
from tests.support.gpt_oss import save_mxfp4
from tests.support.models import config_of, save, save_tiny, tensors, torch

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def filled(*shape):
    return torch.full((*shape[:-1], 2 * shape[-1]), FILLER, dtype=torch.uint8).view(torch.bfloat16)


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
    (root / "gzip").mkdir()
    (root / "gzip/adapter.nemo").write_bytes(
        gzip.compress((root / "tar/adapter.nemo").read_bytes())
    )
    return root


if __name__ == "__main__":
    build(Path(sys.argv[1]))
