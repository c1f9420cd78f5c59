"""`--fit`: drafting an output until its files are within a size."""

from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.basics.sizes import SizeLimit, format_size
from refold.layouts.common.layout import Layout
from refold.model.cache import Cache, estimate_working_memory
from refold.model.job import Job
from refold.model.model import Model
from refold.model.options import Options
from refold.pipeline.prompting import context_length
from refold.quantize.fit import FitRules
from refold.quantize.knapsack import choose_options
from refold.tensors.notes import Notes


def fitted_rules(model: Model, target: Layout[Any], job: Job, limit: SizeLimit) -> FitRules:
    """Return the rules under which all of the output's files together are within the limit."""
    rules = FitRules(model, job, target.fit_candidates)

    def overhead() -> int:
        """Headers, padding, side files and the tensors that have no choice."""
        trial = replace(job, precision=rules, notes=job.notes.blank(), towers_apart=False)
        draft = target.write(model, replace(trial, rounding=job.rounding and job.rounding.blank()))
        return sum(file.size for file in draft.files()) - rules.size

    cache = _require_cache(model, target, job.options) if job.options.context else None
    cached = cache.size(job.options.context or 0) if cache else 0
    most, fixed = limit.bytes_for(model.parameters) - cached, overhead()
    rules.require_all_used(Notes())
    sensitivity = job.rounding.measure(model, target, job) if job.rounding else {}
    measured = rules.measure(sensitivity, job.threads)
    items = [list(options.values()) for options in measured.values()]
    least = sum(min(options).size for options in items)
    while True:
        indexes = choose_options(items, max(least, most - fixed))
        for (name, options), index in zip(measured.items(), indexes, strict=True):
            rules.chosen[name] = list(options)[index]
        # Padding and the number of shards depend on the types, so it may take another round.
        if (fixed := overhead()) + rules.size <= most:
            break
        if rules.size == least:
            raise RefoldError(_too_small(most, fixed + least, cached, model, job))
    if cache:
        _report_memory(cache, model, job)
    if not job.has_importance:
        job.notes.add(
            "warning", "--fit chooses and quantizes far better with --calibrate or --imatrix."
        )
    return rules


def _require_cache(model: Model, target: Layout[Any], options: Options) -> Cache:
    if cache := target.find_cache(model, options.dtype):
        return cache
    raise RefoldError(
        "--context: refold cannot tell the size of this architecture's cache. Leave the flag out, "
        "and take from --fit what the engine reports as it loads the model."
    )


def _report_memory(cache: Cache, model: Model, job: Job) -> None:
    tokens, keeping = job.options.context or 0, cache.keeping
    job.notes.add(
        "info",
        f"--fit leaves {format_size(cache.size(tokens))} for {keeping.engine}'s cache of "
        f"{tokens:,} tokens. Besides, {keeping.engine} needs about "
        f"{format_size(estimate_working_memory(model, keeping))} to compute in, and more without "
        "flash attention or for several chats at once.",
    )
    if tokens > (stated := context_length(model) or tokens):
        job.notes.add("warning", f"--context is longer than the model's own {stated:,} tokens.")


def _too_small(most: int, least: int, cached: int, model: Model, job: Job) -> str:
    bits, most, least = 8 * least / max(1, model.parameters), most + cached, least + cached
    hints = [
        *([f"That includes {format_size(cached)} of cache for --context."] if cached else []),
        *([] if job.has_importance else ["--imatrix allows smaller types."]),
        *(["That includes the types that --precision fixes."] if job.precision else []),
    ]
    return " ".join(
        [
            f"--fit: this model does not go into {format_size(most)}. The least that it takes is "
            f"{least:,} bytes ({format_size(least)}, {bits:.2f} bits per weight).",
            *hints,
        ]
    )
