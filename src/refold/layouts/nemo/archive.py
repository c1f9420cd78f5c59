"""The members of a .nemo adapter: one torch file for each rank, with layers numbered by stage."""

import re
from collections import defaultdict
from collections.abc import Iterator

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document
from refold.layouts.common.rank_files import (
    NEMO_FILE,
    UNEVEN_STAGES,
    Grid,
    Place,
    complete_grid,
    rank_files,
)
from refold.model.config import lookup
from refold.storage.folder import Folder
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor, Tensors

CONFIG, WEIGHTS = "model_config.yaml", NEMO_FILE
TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
VIRTUAL = "virtual_pipeline_model_parallel_size"
TUNING = "peft.lora_tuning"
MCORE, LEGACY = "decoder", "language_model.encoder"
A, B = "linear_in", "linear_out"

_KEY = re.compile(
    r"(?:model_?(?P<chunk>\d{1,4})\.)?(?:model\.)?(?:module\.)?"
    r"(?P<stack>decoder|language_model\.encoder)\.layers\.(?P<layer>\d{1,6})\."
    rf"(?P<module>.+)\.(?P<factor>{A}|{B})\.weight"
)


def weight_files(folder: Folder) -> dict[tuple[int, ...], str]:
    return rank_files(folder, [WEIGHTS])


def new_grid(tp: int, pp: int) -> Grid:
    return Grid(Place(pp, 1, tp), WEIGHTS, tp)


def other_files(folder: Folder, path: str = "") -> Iterator[str]:
    """Yield the tokenizer and other artifacts."""
    for name in folder.names(path):
        if name.endswith("/") and name[0] != "." and path.count("/") < 4:
            yield from other_files(folder, path + name)
        elif not name.endswith("/") and name not in (CONFIG, WEIGHTS):
            yield path + name


def count(config: Document, key: str, where: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value <= 2**24:
        raise RefoldError(f"{where}: {key} is {value!r:.60}, not a positive whole number.")
    return value


def grid_of(folder: Folder, config: Document) -> tuple[Grid, list[str]]:
    """Return the grid and its files, stage by stage.

    One file at the top is the whole adapter, since NeMo's converter leaves stale sizes.
    """
    found = weight_files(folder)
    if list(found.values()) == [WEIGHTS]:
        return new_grid(1, 1), [WEIGHTS]
    if not found:
        raise RefoldError(f"{folder.name}: {WEIGHTS} is missing.")
    tp, pp = (None if config.get(k) is None else count(config, k, folder.name) for k in (TP, PP))
    grid, paths = complete_grid(found, folder.name, (pp, 1, tp))
    return grid, list(paths.values())


Shares = dict[tuple[int, str], dict[str, list[Tensor]]]  # (layer, module): factor: each rank's


def shares_of(
    ranks: list[Tensors], grid: Grid, config: Document, layers: int, where: str, notes: Notes
) -> tuple[Shares, str]:
    """Return each rank's factors under the model's own layer numbers, and the name of the stack."""
    matches = [(n, _parse_names(stored, where, notes)) for n, stored in enumerate(ranks)]
    if not any(found for _, found in matches):
        raise RefoldError(f"{where}: the adapter is empty, it holds no LoRA factors.")
    every = [match for _, found in matches for match, _ in found]
    chunks = 1 + max(int(match["chunk"] or 0) for match in every)
    if any(match["chunk"] for match in every):
        chunks = max(chunks, count(config, VIRTUAL, where, 1))
    elif grid.pp > 1 and count(config, VIRTUAL, where, 1) > 1:
        raise RefoldError(f"{where}: {CONFIG} has virtual stages, but the tensors name none.")
    uneven = [key for key in UNEVEN_STAGES if config.get(key) and grid.pp > 1]
    if uneven or layers % (grid.pp * chunks):
        raise RefoldError(
            f"{where}: its {layers} layers are not spread evenly over {grid.pp * chunks} stages"
            f"{f' ({uneven[0]})' if uneven else ''}, so their numbers are unknown."
        )
    each = layers // (grid.pp * chunks)
    shares: Shares = defaultdict(lambda: {A: [], B: []})
    for number, found in matches:
        stage, rank = divmod(number, grid.tp)
        for match, tensor in found:
            layer = int(match["layer"]) + each * (stage + grid.pp * int(match["chunk"] or 0))
            if int(match["layer"]) >= each:
                raise RefoldError(f"{where}: has {match[0]:.200}, but a stage has {each} layers.")
            held = shares[layer, match["module"]][match["factor"]]
            if len(held) != rank or (held and held[0].shape != tensor.shape):
                raise RefoldError(f"{where}: its ranks disagree about {match[0]:.200}.")
            held.append(tensor)
    for (layer, module), factors in shares.items():
        if lacking := [factor for factor, held in factors.items() if len(held) < grid.tp]:
            raise RefoldError(f"{where}: a rank lacks {module:.200}.{lacking[0]} of layer {layer}.")
    return dict(shares), every[0]["stack"]


def _parse_names(stored: Tensors, where: str, notes: Notes) -> list[tuple[re.Match[str], Tensor]]:
    found, strangers = [], []
    for name, tensor in stored.items():
        if "_extra_state" in name:
            notes.add("info", "Left out as training state", name)
        elif (match := _KEY.fullmatch(name)) and len(tensor.shape) == 2:
            found.append((match, tensor))
        else:
            strangers.append(name)
    if strangers:
        raise RefoldError(f"{where}: holds {listed(strangers, 3)}, which is not a LoRA factor.")
    return found


def check_layers(
    shares: Shares, config: Document, grid: Grid, layers: int, where: str, notes: Notes
) -> None:
    selection = lookup(config, f"{TUNING}.layer_selection")
    adapted = {layer + 1 for layer, _ in shares}
    selected = selection if isinstance(selection, list) else range(1, layers + 1)
    if lacking := [n for n in selected if type(n) is int and n <= layers and n not in adapted]:
        text = f"{where}: {CONFIG} selects layer {listed(lacking)} (from 1), which has no update."
        stale = count(config, PP, where, 1) != grid.pp
        if stale or lookup(config, f"{TUNING}.weight_tying"):
            raise RefoldError(f"{text} A pipeline stage may be missing.")
        notes.add("warning", text)
