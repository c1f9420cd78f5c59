"""Whether `--set vocab_size=N` says what size a source has, or asks for another."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from refold.basics.errors import RefoldError, TransientError
from refold.model.model import Model
from refold.model.part import count
from refold.model.text_facts import text_facts
from refold.pipeline.reading import Opened, read_content
from refold.pipeline.resizing import AXES, VOCABULARY, refuse_cut_tokens

Sizes = Mapping[str, int | None]  # by key of `--set`; None leaves it to the source


def split_resizing(opened: Opened) -> tuple[Opened, dict[str, int]]:
    """Return the source as it is to be read, and the sizes that it is then to be given.

    A size that the stored tensors have already only corrects a config, or cuts a run's padding.
    """
    settings = dict(opened.job.options.set)
    asked = {key: count(settings, key) for key in AXES if settings.get(key) is not None}
    if not asked or opened.layout.kind != "model":
        return opened, {}
    plain = _try_reading(opened, dict.fromkeys(asked))
    for choice in product(*(_candidates(opened, key, size) for key, size in asked.items())):
        sizes = dict(zip(asked, choice, strict=True))
        model = _try_reading(opened, sizes) if any(choice) else plain
        if model and model.family:
            if plain and plain.family and (size := sizes.get(VOCABULARY)):
                refuse_cut_tokens(plain, size, opened.job.notes)
            return _with_sizes(opened, sizes), {k: n for k, n in asked.items() if sizes[k] != n}
    wanted = {k: n for k, n in asked.items() if plain and _states_its_rows(plain, k)}
    return _with_sizes(opened, dict.fromkeys(wanted)), wanted


def _candidates(opened: Opened, key: str, asked: int) -> Iterator[int | None]:
    """Yield what the source's size may be: as asked, as it states, or as a table's rows show."""
    tables = AXES[key].tables_among(opened.checkpoint.ranks[0]).values()
    yield from dict.fromkeys([asked, None, *sorted({table.shape[0] for table in tables})[-3:]])


def _states_its_rows(model: Model, key: str) -> bool:
    """Return whether the config of an unknown architecture gives the size of one of its tables."""
    tables = AXES[key].tables_among(model.extras).values()
    return any(table.shape[0] == text_facts(model).get(key) for table in tables)


def _with_sizes(opened: Opened, sizes: Sizes) -> Opened:
    options = opened.job.options
    settings = {key: value for key, value in options.set.items() if key not in sizes}
    settings |= {key: size for key, size in sizes.items() if size}
    return replace(opened, job=replace(opened.job, options=replace(options, set=settings)))


def _try_reading(opened: Opened, sizes: Sizes) -> Model | None:
    """Return the model that the headers give with these sizes, or None if they give none."""
    job = _with_sizes(opened, sizes).job
    trial = replace(opened, job=replace(job, reads_values=False, notes=job.notes.blank()))
    try:
        content = read_content(trial, base_towers=False)
    except TransientError:
        raise
    except RefoldError:
        return None
    return content if isinstance(content, Model) else None
