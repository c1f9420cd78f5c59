"""The script that runs under `--python`. It is never imported, and imports nothing of refold.

Usage: in_python.py ENGINE FOLDER REQUEST.json RESULT.json LOGITS.f32

The request has the `text`, the most `tokens` to run, and perhaps the `ids` to run instead of the
text's own. The result has the text's `ids`, the ids that `ran`, the engine's `version` and the
weights that were `missing`; or else only `absent`, the package that is not installed.
"""

from __future__ import annotations

import json
import random
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

_PACKAGES = {"transformers": ("transformers", "torch"), "mlx-lm": ("mlx_lm", "transformers")}
_ONLY_FILES = {"trust_remote_code": False, "local_files_only": True}


def _by_transformers(folder: Path, ids: list[int]) -> tuple[Any, list[str]]:
    torch, transformers = import_module("torch"), import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(folder, **_ONLY_FILES)
    kind = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        kind = transformers.AutoModelForImageTextToText
    dtype = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    # Eager attention has every feature of a family, and a config cannot name a kernel to fetch.
    options = {dtype: torch.float32, "attn_implementation": "eager", **_ONLY_FILES}
    model, loaded = kind.from_pretrained(folder, output_loading_info=True, **options)
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits
    return logits[0].float().numpy(), sorted(loaded["missing_keys"])


def _by_mlx_lm(folder: Path, ids: list[int]) -> tuple[Any, list[str]]:
    core = import_module("mlx.core")
    model, _ = import_module("mlx_lm.utils").load_model(folder)
    model.set_dtype(core.float32)
    cache = import_module("mlx_lm.models.cache").make_prompt_cache(model)  # layers may share it
    logits = model(core.array([ids]), cache=cache)[0]
    return import_module("numpy").array(logits.astype(core.float32)), []


def _run(engine: str, folder: Path, request: dict[str, Any], logits_file: str) -> dict[str, Any]:
    if absent := [name for name in _PACKAGES[engine] if util.find_spec(name) is None]:
        return {"absent": absent[0]}
    own = None
    if request["tokenize"]:
        tokenizer = import_module("transformers").AutoTokenizer
        own = tokenizer.from_pretrained(folder, **_ONLY_FILES)(request["text"])["input_ids"]
    ids = request["ids"] or own
    ids = ids or random.Random(0).choices(range(request["vocabulary"]), k=request["tokens"])
    ids = ids[: request["tokens"]]
    logits, missing = (_by_transformers if engine == "transformers" else _by_mlx_lm)(folder, ids)
    logits.astype("<f4").tofile(logits_file)
    return {"ids": own, "ran": ids, "missing": missing, "version": metadata.version(engine)}


if __name__ == "__main__":
    engine, folder, request, result, logits_file = sys.argv[1:]
    answer = _run(engine, Path(folder), json.loads(Path(request).read_bytes()), logits_file)
    Path(result).write_text(json.dumps(answer), encoding="utf-8")
