"""Whether a GGUF still holds together after `--set` has changed its own keys."""

import gguf as ggml_names

from refold.basics.errors import RefoldError, listed
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import ARCHITECTURE
from refold.containers.gguf.values import Metadata, scalar
from refold.layouts.gguf.hyperparameters import EMBEDDING
from refold.layouts.gguf.reading import to_model
from refold.model.job import Job
from refold.tokenizers import cuts, keys
from refold.tokenizers.special_ids import ALL_ENDS

_FREE = (keys.TEMPLATE, ALL_ENDS)  # named templates, and a key of Ollama's
_OF_THE_CARD = ("general.license", "general.author")


def check_edits(edited: Gguf, before: Metadata, job: Job) -> None:
    """Refuse keys that contradict the tensors, and warn of those that nothing would read.

    The keys of a GGUF source were edited as it was read, and so are in `before` already.
    """
    metadata, name = edited.metadata, scalar(edited.metadata, ARCHITECTURE)
    stated = {key for key in job.options.set if key in metadata}
    changed = [key for key in job.options.set if metadata.get(key) != before.get(key)]
    for key in changed:
        # The other `general.` keys come from a folder's name, which states nothing.
        derived = key.startswith("general.") and not key.startswith(_OF_THE_CARD)
        if key.startswith(f"{name}.") or (key in before and not derived):
            job.notes.edited(key)
    if structural := [key for key in changed if key.startswith((f"{name}.", ARCHITECTURE))]:
        _require_consistent(edited, structural)
    rows = edited.tensors[EMBEDDING].rows if EMBEDDING in edited.tensors else None
    for key in sorted(stated & {keys.TOKENS, keys.TYPES, keys.SCORES}):
        if rows and (metadata[key].items or (None, None))[1] != rows:
            raise RefoldError(f"--set {key}: needs a list of {rows:,} items, one for each token.")
    for key in sorted(stated - _known_keys(str(name))):
        if key.startswith((f"{name}.", "tokenizer.")) and not key.startswith(_FREE):
            job.notes.add("warning", f"--set {key}: llama.cpp is not known to read such a key.")
    known = (*cuts.CUTS, *cuts.NEWER_CUTS)
    names = {*cuts.UNCUT, *(each for cut in known for each in cut.names.split())}
    if keys.PRE in changed and scalar(metadata, keys.PRE) not in {None, *names}:
        job.notes.add("warning", f"--set {keys.PRE}: llama.cpp is not known to have that name.")


def _require_consistent(edited: Gguf, changed: list[str]) -> None:
    cause = f"With --set {listed(changed)}, the GGUF's keys contradict its tensors."
    try:
        strays = to_model(edited, Job()).strays
    except RefoldError as error:
        raise RefoldError(f"{cause}\n{error}") from error
    if strays:
        raise RefoldError(f"{cause}\nThey leave no place for {listed(strays)}.")


def _known_keys(architecture: str) -> set[str]:
    groups = (group for group in vars(ggml_names.Keys).values() if isinstance(group, type))
    spelled = (key for group in groups for key in vars(group).values() if isinstance(key, str))
    return {key.replace("{arch}", architecture) for key in spelled}
