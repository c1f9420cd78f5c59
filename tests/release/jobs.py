"""A matrix of tiny jobs over the layouts and families of releases 0.1.0 and 0.2.0.

A job is named by its steps: `llama > meta tp=2 > hf` converts the input `llama` to `meta`, and that
to `hf`. `@name` is the path of an input, and `stored/` holds what they wrote or read.
"""

from contextlib import chdir
from pathlib import Path

import refold
from tests.release.inputs import FAMILIES, INPUTS, RELEASES
from tests.release.outlines import OUTLINES

STORED = Path(__file__).with_name("stored")

_KNOWN = " ".join(family for family in FAMILIES if family != "in_house")
# a step: the inputs that take it, and then go back to hf
_THERE_AND_BACK = {
    "gguf": f"{_KNOWN} chat llama3 biased float32",
    "codebook quant=q8_0": "llama gemma2 qwen3_moe gpt_oss chat",
    "megatron": "llama chat",
    "megatron tp=2 pp=2": "llama mistral phi3 qwen2 qwen3 mixtral qwen3_moe gpt_oss chat",
    "meta": "llama llama3 chat phi3",
    "meta tp=2": "llama",
    "mistral": "llama mistral",
    "mlc": "llama mistral gemma gemma2 phi phi3 qwen2 qwen3 biased chat",
    "rtp-llm": "llama chat",
    "rtp-llm tp=2": "llama mistral gemma cohere phi3 qwen2 qwen3",
    "rtp-llm tp=2 set=fuse_w13=false": "llama",
    "gpt-oss quant=mxfp4": "gpt_oss",
    "baichuan": "ungrouped",
    "internlm": "biased",
    "internlm2": "llama biased",
    "yi": "llama",
    "mixformer": "phi",
    "phi-msft": "phi",
    "hf container=torch": "llama in_house",
    "hf max_shard_size=300KB": "chat in_house",
    "gguf max_shard_size=500KB": "chat",
    "hf experts=fused": "mixtral qwen3_moe",
    "hf experts=split": "gpt_oss",
}
_GGUF_QUANTS = (
    "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k_s q3_k_m q3_k_l q4_k_s q4_k_m q5_k_s q5_k_m "
    "q6_k tq1_0 tq2_0"
)
_MLC_QUANTS = "q0f16 q0f32 q4f16_0 q4f16_1 q4f16_2 q4bf16_0 q4bf16_1 q4f32_1 q3f16_0 q3f16_1"
_ADAPTER_STEPS = ("nemo", "nemo tp=2 pp=2", "nemo-canonical tp=2", "gguf", "megatron")

_SINCE_0_1 = [
    *(f"{family} > hf" for family in FAMILIES),
    *(f"{name} > {step} > hf" for step, all_ in _THERE_AND_BACK.items() for name in all_.split()),
    *(f"wide > gguf quant={quant}" for quant in _GGUF_QUANTS.split()),
    *(f"wide > gguf quant={quant} > hf" for quant in ("q2_k", "q3_k_m", "q4_k_m", "q5_1", "tq1_0")),
    *(f"llama > mlc quant={quant}" for quant in _MLC_QUANTS.split()),
    *(f"llama > mlc quant={quant} > hf" for quant in ("q4f16_1", "q3f16_0")),
    *(f"{method} > hf{cast}" for method in RELEASES for cast in ("", " dtype=bf16")),
    *(f"lora > {step} base=@llama > peft base=@llama" for step in _ADAPTER_STEPS),
    "llama > hf dtype=f16",
    "llama > hf dtype=f32",
    "float32 > hf dtype=bf16",
    "in_house > hf dtype=f16",
    "llama > hf set=rope_theta=250000",
    "llama > gguf quant=q4_k_m",
    "llama > gguf quant=q8_0 > gguf quant=q4_0",
    "llama > meta tp=2 > megatron pp=2",
    "llama > megatron tp=2 pp=2 > hf base=@llama",
    "chat > mlc quant=q4f16_1 set=conv_template=chatml",
    "wide > hf quant=fp8 > hf dtype=bf16",
    "wide > gguf quant=q4_k_m > codebook > gguf",
    "wide_moe > gguf quant=q4_k_m",
    "wide_moe > hf quant=fp8",
    "wide_moe > gguf precision=@stored/precision.yaml",
    "wide_moe > codebook precision=@stored/precision.yaml > gguf",
    "gpt_oss > hf quant=mxfp4 > hf dtype=bf16",
    "gpt_oss > hf quant=mxfp4 > gguf > hf",
    "gpt_oss > gguf quant=mxfp4_moe",
    "gptq > gguf",
    "smoothquant > hf",
    "smoothquant > rtp-llm tp=2",
    "alibi > rtp-llm tp=2 > baichuan",
    "alibi > gguf > baichuan",
    "lora > peft container=torch > peft dtype=bf16",
    "lora > peft base=@llama set=module_names=internlm2",
    "lora_qv > nemo base=@llama",
    "rslora > gguf base=@llama",
    "lora_phi3 > gguf base=@phi3",
    "lora_moe > gguf base=@qwen3_moe",
    "lora_moe > peft base=@qwen3_moe experts=fused",
    "llama > hf lora=@lora",
    "llama > hf lora=@lora lora=@rslora dtype=f32",
    "llama > meta tp=2 lora=@lora_qv",
    "float32 > gguf lora=@lora quant=q8_0",
    "phi3 > hf lora=@lora_phi3",
    "qwen3_moe > hf lora=@lora_moe",
    "in_house > hf lora=@lora",
    "llama > @stored/acme.yaml",
    "stored/acme > hf from_=@stored/acme.yaml",
    "stored/model.gguf > hf",
    "stored/codebook > hf",
    "stored/mlc > hf",
]

_TOWERED = "gemma3 gemma4 qwen2_5_vl qwen3_vl_moe mistral3 llava-clip qwen2_audio"
_IN_MLX = (
    "llama chat gemma2 qwen3_moe gpt_oss afmoe deepseek_v3 deepseek_v32 gemma4_text glm4_moe "
    "granitemoe kimi_linear lfm2 minimax_m2 nemotron_h qwen3_5_moe_text qwen3_next"
)
_IN_MEGATRON = "deepseek_v3 glm4 minimax_m2 qwen2_moe qwen3_5_text qwen3_next"
_THERE_AND_BACK_SINCE_0_2 = {
    "gguf": " ".join([*OUTLINES, "embedder", "scorer", "carded"]),
    "mlx": _IN_MLX,
    "megatron container=torch_dist": f"llama qwen3_moe gpt_oss {_IN_MEGATRON}",
    "megatron tp=2 ep=2": "qwen3_moe deepseek_v3",
    "hf experts=fused": "deepseek_v3 qwen3_5_moe_text",
}
_WEIGHTED = "q2_k_s q4_k_m iq1_s iq1_m iq2_xxs iq2_xs iq2_m iq3_xxs iq3_m iq4_xs iq4_nl"
_MLX_QUANTS = "q2 q3 q4 q5 q6 q8 mxfp4 nvfp4 mxfp8 mixed_3_6"
_HF_QUANTS = ("fp8-channel", "int4", "int8", "nvfp4")

_SINCE_0_2 = [
    *(
        f"{name} > {step} > hf"
        for step, names in _THERE_AND_BACK_SINCE_0_2.items()
        for name in names.split()
    ),
    *(f"{name} > hf text_only=1" for name in _TOWERED.split()),
    *(f"thin > gguf quant={quant} imatrix=@thin.dat" for quant in _WEIGHTED.split()),
    *(f"thin > mlx quant={quant}" for quant in _MLX_QUANTS.split()),
    *(f"thin > hf quant={quant} > hf dtype=bf16" for quant in _HF_QUANTS),
    *(f"wide_moe > hf quant={quant}" for quant in _HF_QUANTS[:3]),
    *(f"{name} > hf quant=fp8-channel" for name in ("deepseek_v3", "qwen3_5_text", "gemma3")),
    "thin > gguf quant=q1_0",
    "thin > gguf quant=iq4_xs > hf",
    "thin > gguf quant=iq3_s > codebook > gguf",
    "thin > gguf quant=q4_k_m,q6_k",
    "thin > gguf fit=4.5bpw imatrix=@thin.dat",
    "thin > gguf fit=350KB",
    "thin > mlx fit=5bpw imatrix=@thin.dat",
    "thin > mlx quant=q4 imatrix=@thin.dat",
    "thin > mlx quant=q4 > hf dtype=bf16",
    "thin > hf quant=int4 imatrix=@thin.dat",
    "thin > gguf precision=@stored/0.2.0/fitted.yaml imatrix=@thin.dat",
    "thin > mlx precision=@stored/0.2.0/mlx.yaml",
    "llama > hf quant=base base=@compressed-tensors",
    "llama > mlc quant=q0bf16",
    "wide > hf layers=0,2",
    "wide > gguf > gguf layers=1-2",
    "gemma3 > gguf quant=q8_0",
    "qwen3_next > gguf quant=q4_k_m",
    "deepseek_v3 > gguf quant=q4_k_m",
    "carded > hf quant=fp8-channel",
    "carded > gguf > gguf set=general.name=Mended",
    "lora > mlx base=@llama > peft base=@llama",
    "stored/0.2.0/acme > hf from_=@stored/0.2.0/acme.yaml",
    *(f"stored/0.2.0/{name}.gguf > hf" for name in ("model", "embedder", "scorer", "vision")),
    "stored/0.2.0/codebook > gguf",
    "stored/0.2.0/mlc > hf",
]
# Every beginning of a job is a job too.
JOBS = list(
    dict.fromkeys(
        " > ".join(steps[:count])
        for steps in (job.split(" > ") for job in _SINCE_0_1 + _SINCE_0_2)
        for count in range(2, len(steps) + 1)
    )
)

# A job that a release ran and that is now refused: the differences under which it still runs.
ACCEPTED = {
    "chat > mlc": ["conv_template"],
    "gemma2 > mlc": ["attn_logit_softcapping"],
    "cohere > rtp-llm tp=2": ["rope_theta"],
    "llava-clip > gguf": ["vision_tower"],
    **{
        f"deepseek_v3 > megatron {form}{back}": ["topk_group"]
        for form in ("container=torch_dist", "tp=2 ep=2")
        for back in ("", " > hf")
    },
}


class Outputs:
    """Runs each job once, in `folder`."""

    def __init__(self, folder, accepted=ACCEPTED):
        self.folder, self.accepted = folder, accepted

    def path(self, job):
        """The path of a job's output, or of an input. An output is alone in its parent."""
        if job in INPUTS:
            if not (path := self.folder / job).exists():
                INPUTS[job](path)
            return path
        source, _, step = job.rpartition(" > ")
        if not source:
            return STORED / job.removeprefix("stored/")
        layout, *keywords = step.split()
        parent = self.folder / job.replace(" > ", "--").replace("/", "_").replace(" ", ",")
        path = parent / {"gguf": "out.gguf", "nemo": "out.nemo"}.get(layout, "out")
        if not any(parent.glob("out*")):
            options = {"to": self._value(layout)} | self._keywords(keywords)
            options |= {"accept": self.accepted[job]} if job in self.accepted else {}
            if "," in options.get("quant", ""):
                path = path.with_stem("out-{quant}")
            with chdir(self.folder):
                refold.convert(self.path(source), path, **options)
        return min(parent.glob("out*"))

    def _keywords(self, texts):
        keywords = {}
        for key, _, text in (text.partition("=") for text in texts):
            if key in ("lora", "set"):
                keywords.setdefault(key, []).append(self._value(text))
            elif key == "imatrix":  # a GGUF names it as it was typed
                keywords[key] = self._value(text).name
            else:
                keywords[key] = bool(text) if key == "text_only" else self._value(text)
        return keywords

    def _value(self, text):
        if text.startswith("@"):
            return self.path(text[1:])
        return int(text) if text.isdigit() else text
