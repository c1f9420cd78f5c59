"""Runs one peer of calibration: its arguments are PEER MODEL TEXT TOKENS OUTPUT.

Each gets the sequences that refold takes, and computes in float32, which is fastest on a CPU.
"""

import sys
from pathlib import Path

import transformers

LENGTH, GROUP = 512, 64


def auto_round(source, sequences, out, **options):
    import torch
    from auto_round import AutoRound

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    AutoRound(
        model,
        transformers.AutoTokenizer.from_pretrained(source),
        scheme="GGUF:Q4_K_M",
        dataset=[torch.tensor([ids]) for ids in sequences],
        nsamples=len(sequences),
        seqlen=LENGTH,
        amp=False,
        enable_torch_compile=False,
        **options,
    ).quantize_and_save(out, format="gguf:q4_k_m")


def mlx_gptq(source, sequences, out):
    """With four bits for the embedding too, so that the bytes are the same."""
    from benchmarks.mlx_blas import load_blas

    load_blas()
    from mlx import core
    from mlx_lm import utils
    from mlx_lm.quant.gptq import gptq_quantize

    model, tokenizer, config = utils.load(source, return_config=True)
    model.set_dtype(core.float32)
    model, config["quantization"] = gptq_quantize(model, core.array(sequences), 4, GROUP, 4, GROUP)
    model.set_dtype(core.bfloat16)
    utils.save(out, source, model, tokenizer, config)


def llm_compressor(source, sequences, out):
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = GROUP
    mask = torch.ones(LENGTH, dtype=torch.long)
    samples = [{"input_ids": torch.tensor(ids), "attention_mask": mask} for ids in sequences]
    oneshot(
        model=transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        dataset=torch.utils.data.DataLoader(samples),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        max_seq_length=LENGTH,
        num_calibration_samples=len(sequences),
        output_dir=out,
    )


PEERS = {
    "auto-round-searched": lambda *arguments: auto_round(*arguments, iters=0),
    "auto-round-tuned": lambda *arguments: auto_round(*arguments, iters=50, batch_size=1),
    "mlx-gptq": mlx_gptq,
    "llm-compressor": llm_compressor,
}

if __name__ == "__main__":
    peer, source, text, tokens, out = sys.argv[1:]
    ids = transformers.AutoTokenizer.from_pretrained(source)(Path(text).read_text()).input_ids
    wanted, present = int(tokens) // LENGTH, len(ids) // LENGTH
    starts = (number * present // wanted * LENGTH for number in range(wanted))
    PEERS[peer](source, [ids[start : start + LENGTH] for start in starts], out)
