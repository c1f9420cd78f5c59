"""`--fit`: drafting an output until its files are within a size."""

from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.basics.sizes import SizeLimit, format_size
from refold.layouts.common.layout import Layout
from refold.model.job import Job
from refold.model.model import Model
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

    most, fixed = limit.bytes_for(model.parameters), overhead()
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
            raise RefoldError(_too_small(most, fixed + least, model, job))
    if not job.has_importance:
        job.notes.add(
            "warning", "--fit chooses and quantizes far better with --calibrate or --imatrix."
        )
    return rules


def _too_small(most: int, least: int, model: Model, job: Job) -> str:
    bits = 8 * least / max(1, model.parameters)
    hints = [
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
