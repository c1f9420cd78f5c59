"""Runs models in vLLM, under the Python of .oracles/vllm. engine.py starts it.

Each line of its input is a request in JSON. A fork answers it, since a process holds one engine and
importing vLLM takes far longer than running a tiny model.
"""

# ruff: noqa: E402 (vLLM reads its settings while it is imported)
import importlib.machinery
import json
import os
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it asks the routing table for an outside address
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_KIMI_K3_GEMM_AR": "0",  # it would import a GPU's library
    "VLLM_LOGGING_LEVEL": "WARNING",
}
REPLIES = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

import numpy as np
import transformers.image_utils  # noqa: F401 (it must see that torchvision is absent)

# torchvision does not fit this torch. Multimodal classes import it, and text never reaches it.
for name in (
    "",
    ".transforms",
    ".transforms.functional",
    ".transforms.v2",
    ".transforms.v2.functional",
):
    spec = importlib.machinery.ModuleSpec(f"torchvision{name}", None)
    sys.modules[spec.name] = MagicMock(__spec__=spec)

import patches
import vllm.v1.worker.cpu_worker  # noqa: F401 (imported once, for all forks)
from vllm import LLM, SamplingParams
from vllm.config import PoolerConfig
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda function: function()  # it would import vLLM for each model
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_logprobs": -1,
    "max_model_len": 64,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 64 << 20,
    # The CPU's kernel misreads heads that a model has not flattened, so torch rotates them.
    "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},
}


def run(folder, tokens, options):
    """The log-probabilities that follow each token but the last, or an encoder's vectors."""
    prompt = {"prompt_token_ids": tokens}
    if options.get("runner") == "pooling":
        engine = LLM(folder, pooler_config=PoolerConfig(task="token_embed"), **SMALL | options)
        [result] = engine.encode(prompt, pooling_task="token_embed", use_tqdm=False)
        return result.outputs.data.float().numpy()
    asked = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    [result] = LLM(folder, **SMALL | options).generate(prompt, asked, use_tqdm=False)
    return np.array(
        [[row[i].logprob for i in range(len(row))] for row in result.prompt_logprobs[1:]]
    )


def answer(request):
    stem = Path(request["stem"])
    with stem.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        patches.install(request["only_loads"])
        np.save(stem, run(request["folder"], request["tokens"], request["options"]))
    except patches.LoadedError:
        np.save(stem, np.empty(0))
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()


for line in sys.stdin:
    if (child := os.fork()) == 0:
        answer(json.loads(line))
        os._exit(0)
    print(os.waitpid(child, 0)[1], file=REPLIES, flush=True)
