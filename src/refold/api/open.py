"""`refold.open`: a checkpoint as a mapping of lazy tensors."""

from dataclasses import replace
from functools import partial
from typing import Any

from refold.api.sources import AnySource, in_memory, reopen, resolve_source
from refold.api.weights import Resolved, Weights
from refold.basics.errors import RefoldError
from refold.basics.options import options_of, parse_options, with_keywords
from refold.containers.documents import Document, json_blob, read_json
from refold.layouts.common import hf_folder
from refold.layouts.hf.config import copied_config
from refold.layouts.peft import config as peft_config
from refold.model.adapter import Adapter
from refold.model.model import Model
from refold.model.options import OF_THE_SOURCE, OF_THE_WORKER, Options
from refold.pipeline.reading import Opened, open_source, read_content, start_job
from refold.pipeline.stored_sizes import split_resizing
from refold.pipeline.translation import Translation, translate
from refold.storage.blob import Blob

_CONFIG_FILES = {"hf": hf_folder.CONFIG, "peft": peft_config.CONFIG}


_OF_FILES = ("container", "max_shard_size", "calibrate", *OF_THE_WORKER)


@with_keywords(*(each for each in options_of(Options) if each.name not in _OF_FILES))
def open(src: AnySource, *, rank: int | None = None, **keywords: Any) -> Weights:  # noqa: A001
    """Return the tensors of `src` as it stores them, or as `convert` would with these keywords.

    Nothing is written. A layout with ranks is joined unless `rank` is given.
    """
    source, options = resolve_source(src, parse_options(Options, keywords))
    job = start_job(options if rank is not None else replace(options, tp=1, pp=1, ep=1))
    as_stored = job.options == Options(**{name: getattr(options, name) for name in OF_THE_SOURCE})
    if as_stored and not split_resizing(opened := open_source(source, job))[1]:
        ranks, config = opened.checkpoint.ranks, partial(_stated_config, opened)
        resolve = partial(reopen, source, options)
        if rank is None:
            return Weights(opened.layout.joined(opened.checkpoint, opened.job), config, resolve)
    else:
        translation = translate(source, job, same_layout=True)
        job.notes.require_accepted()
        ranks, config = translation.draft.ranks, partial(_written_config, translation)
        resolve = partial(_resolve_draft, translation)
    if not 0 <= (rank or 0) < len(ranks):
        raise RefoldError(f"rank={rank}: the ranks are numbered 0 to {len(ranks) - 1}.")
    return Weights(ranks[rank or 0], config, _refuse_share if ranks[1:] else resolve)


def _resolve_draft(translation: Translation, options: Options) -> Resolved:
    """Return weights that no file holds as a source, with their config and side files."""
    layout = translation.target.name
    if layout not in _CONFIG_FILES:
        raise RefoldError(
            f"These weights were opened for the {layout} layout, which is read only from its "
            'files. Open them with to="hf", or write them first.'
        )
    files, name = dict(translation.content.files), _CONFIG_FILES[layout]
    if config := _written_config(translation):
        files[name] = json_blob(name, config)
    return in_memory(translation.draft.ranks[0], files), options


def _refuse_share(options: Options) -> Resolved:
    raise RefoldError("These weights are one rank's share. Open them without `rank`.")


def _stated_config(opened: Opened) -> Document:
    stated = opened.checkpoint.config
    if opened.layout.name in _CONFIG_FILES and stated is not None and not opened.job.options.set:
        return stated
    return _config_of(read_content(opened))


def _written_config(translation: Translation) -> Document:
    if name := _CONFIG_FILES.get(translation.target.name):
        for file in translation.draft.files():
            if file.name == name:
                return read_json(Blob.holding(file.segments[0].tensor.array().tobytes(), name))
    return _config_of(translation.content)


def _config_of(content: Model | Adapter) -> Document:
    if isinstance(content, Model):
        return copied_config(content) or {}
    if content.origin.layout == "peft" and content.origin.config:
        return content.origin.config
    return content.description
