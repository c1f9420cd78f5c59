"""Runs a changed model in transformers and, through refold, in an engine."""

import functools
import shutil

import numpy as np

import refold
from refold.model.layer_names import text_config
from tests.families import heads, tiny
from tests.families.newer import library
from tests.layouts.mlx import families as mlx_families
from tests.support import llama_cpp, models

IDS = [(37 * i * i + 11 * i + 5) % 590 for i in range(24)]
BOUND = 0.005  # llama.cpp looks GELU up in a table of F16
NEWER = tiny.listed("NEWER") | tiny.listed("ALSO_NEWER")


class LlamaCpp:
    """Build 9222."""

    layout = "gguf"

    def judges(self, name):
        return bool(tiny.FAMILIES[name].spellings("gguf")) and name not in NEWER

    def base(self, name):
        return {}

    def run(self, name, path):
        return llama_cpp.logits(path, tiny.PROMPT)

    def round_like_engine(self, model):
        """llama.cpp looks GELU up in a table of F16, and a random model can magnify that."""
        for module in model.modules():
            if "gelu" in type(module).__name__.lower():
                module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
                module.register_forward_hook(lambda _, __, output: output.half().float())

    def context(self, path):
        metadata = llama_cpp.metadata(path)
        return metadata.get(f"{metadata['general.architecture'][1]}.context_length", (0, None))[1]


class NewerLlamaCpp(LlamaCpp):
    def judges(self, name):
        return bool(tiny.FAMILIES[name].spellings("gguf"))

    def base(self, name):
        # With few heads, an indexer scores several tokens 0, and engines break the tie apart.
        return NEWER.get(name, {}) | ({"index_n_heads": 32} if name == "glm_moe_dsa" else {})

    def run(self, name, path):
        return IDS, library.logits(path, IDS, flash=name in tiny.listed("NEEDS_FLASH"))


class MlxLm:
    layout = "mlx"

    def judges(self, name):
        return name in mlx_families.JUDGED

    def base(self, name):
        return mlx_families.CONFIGS.get(name, {})

    def run(self, name, path):
        from tests.layouts.mlx import engine

        return IDS, engine.logits(engine.load(path), IDS)

    def round_like_engine(self, model):
        pass

    def context(self, path):
        return text_config(models.config_of(path)).get("max_position_embeddings")


ENGINES = {"llama.cpp": LlamaCpp(), "newer-llama.cpp": NewerLlamaCpp(), "mlx-lm": MlxLm()}


def _in_transformers(name, folder, settings):
    """Return the saved model and its results, or None if transformers cannot run that config."""
    try:
        if name in tiny.ENCODERS:
            model = heads.load(heads.save(name, "Model", folder, **settings))
            results = heads.output(model)
        else:
            model = tiny.load(name, tiny.save(name, folder, **settings))
            results = models.logits(model, [IDS])
    except Exception:
        return None
    return (model, results) if results.isfinite().all() else None


@functools.cache
def _unchanged(name, engine, work):
    _, results = _in_transformers(name, work / "unchanged", ENGINES[engine].base(name))
    return results


def outcome(name, engine, label, change, work):
    """Return `invalid`, `refused`, `mended`, `followed` or `ignored`; or else what is wrong."""
    judge, folder = ENGINES[engine], work / "changed"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    found = _in_transformers(name, folder / "hf", judge.base(name) | change)
    if found is None:
        return "invalid"
    model, results = found
    before = _unchanged(name, engine, work)
    moved = results.shape != before.shape or tiny.error(results, before) > 1e-6
    path = folder / f"out.{judge.layout}"
    try:
        report = refold.convert(folder / "hf", path, to=judge.layout, dtype="f32")
    except refold.RefoldError as error:
        ignored = label.startswith("foreign") or change.keys() & tiny.listed("IGNORED").get(
            name, ()
        )
        shows_later = label.endswith("dynamic")  # beyond the context
        # Gemma 2 is judged with eager attention, for its cap, and only the default obeys this key.
        shows_elsewhere = name == "gemma2" and "use_bidirectional_attention" in change
        needless = ignored and not (moved or shows_later or shows_elsewhere)
        return f"refused for nothing: {error}" if needless else "refused"
    try:
        error = _engine_error(name, judge, model, folder / "hf", path)
    except Exception as failure:
        return f"the engine fails: {str(failure)[-300:]}"
    if not error < BOUND:
        return f"the engine is off by {error:.3f}{'' if moved else ', and transformers ignores it'}"
    return "mended" if report.mended else "followed" if moved else "ignored"


def _engine_error(name, judge, model, source, path):
    embeds = name == "gemma3_text" and model.config.use_bidirectional_attention
    if name in tiny.ENCODERS or embeds:
        return heads.hidden_error(source, path.with_name("again.gguf"))
    ids, actual = judge.run(name, path)
    if as_run := tiny.listed("AS_RUN").get(
        name
    ):  # a harmless difference, which a tiny model magnifies
        model = tiny.load(name, source, **as_run)
    judge.round_like_engine(model)
    within = slice(judge.context(path))
    return tiny.error(np.asarray(actual)[within], models.logits(model, [ids])[0][within])
