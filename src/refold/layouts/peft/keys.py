"""PEFT's tensor names, to and from updates that are addressed by the name of their weight."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document
from refold.layouts.peft.config import (
    TOKEN_IDS,
    TOKENS_ALONE,
    Patterns,
    names_in,
    suffixes,
    token_ids,
)
from refold.model.adapter import (
    ALPHA,
    RSLORA,
    UNGATHERED,
    Target,
    TrainedTokens,
    Update,
    checked_alpha,
    checked_update,
    require_weights,
)
from refold.model.mapping.assembly import DERIVED_BUFFERS
from refold.tensors import ops
from refold.tensors.notes import Notes
from refold.tensors.tensor import Shape, Tensor, Tensors

PREFIX, _WRAPPED = "base_model.model.", ".base_layer"
_A, _B, _BIAS = "lora_A.weight", "lora_B.weight", "lora_B.bias"
_EMBEDDING_A, _EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
_MAGNITUDE = "lora_magnitude_vector"
# A dump of the model's own state also has the adapter's name, such as `default`, in each key.
_FACTOR = re.compile(
    r"(?P<module>.+)\.(?P<factor>lora_(?:[AB]|embedding_[AB]|magnitude_vector))"
    r"(?:\.(?!weight$|bias$)[\w-]+)?(?P<part>\.weight|\.bias)?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.trainable_tokens_delta(\.[\w-]+)?")
_SAVED_COPY = re.compile(r"\.modules_to_save(\.(?!weight$|bias$)[\w-]+)?(?=\.)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.|$)")
_LONGEST_NAME = 1000


def without_wrappers(name: str) -> str:
    """Return the name that a tensor or a module had before PEFT wrapped it."""
    return _WRAPPERS.sub("", name)


def read_keys(
    stored: Tensors, config: Document, where: str, notes: Notes
) -> tuple[dict[Target, Update], dict[Target, Tensor], dict[Target, TrainedTokens]]:
    """Return the updates, the whole tensors and the trained tokens."""
    modules: dict[str, Tensors] = defaultdict(dict)
    plain: Tensors = {}
    copies: Tensors = {}  # PEFT saves a module of a resized model under both names
    rows: Tensors = {}
    for key, tensor in stored.items():
        name = key.removeprefix(PREFIX)
        if ".original_module." in name or name.endswith(DERIVED_BUFFERS):
            notes.add("info", "Left out of the adapter, since the base has them", key)
            continue
        if len(name) <= _LONGEST_NAME and (match := _FACTOR.fullmatch(name)):
            linear = match["factor"] in ("lora_A", "lora_B")
            holder = modules[match["module"]]
            name = match["factor"] + ((match["part"] or ".weight") if linear else "")
        elif "lora_" in name or len(name) > _LONGEST_NAME:
            raise RefoldError(f"{where}: {key[:200]} is not a tensor of plain LoRA or DoRA.")
        elif not tensor.size:
            raise RefoldError(f"{where}: {key} is empty. {UNGATHERED}")
        elif match := _TOKENS.fullmatch(name):
            holder, name = rows, without_wrappers(match["module"])
        else:
            holder = copies if _SAVED_COPY.search(name) else plain
            name = without_wrappers(_SAVED_COPY.sub("", name))
        if holder.setdefault(name, tensor) is not tensor:
            raise RefoldError(f"{where}: {key} is there twice. Save one adapter at a time.")
    if not modules and (not rows or config.get("peft_type") != TOKENS_ALONE):
        raise RefoldError(f"{where}: the adapter is empty, it holds no LoRA factors. {UNGATHERED}")
    if config.get(TOKEN_IDS) and not rows:
        raise RefoldError(f"{where}: the config lists {TOKEN_IDS}, but their rows were not saved.")
    reader = _ModuleReader(config, where, modules.keys())
    return (
        dict(map(reader.read, modules, modules.values())),
        dict((plain | copies).items()),
        {
            f"{name}.weight": _read_tokens(name, tensor, config, where)
            for name, tensor in rows.items()
        },
    )


def _read_tokens(module: str, rows: Tensor, config: Document, where: str) -> TrainedTokens:
    require_weights(module, rows)
    ids = token_ids(config, module, where)
    if rows.shape[:-1] != (len(ids),):
        raise RefoldError(
            f"{where}: the config lists {len(ids)} trained tokens, but their rows of {module} are "
            f"{list(rows.shape)}."
        )
    return TrainedTokens(ids, rows)


class _ModuleReader:
    def __init__(self, config: Document, where: str, wrappers: Collection[str]) -> None:
        self.config, self.where, self.wrappers = config, where, wrappers
        self.ranks = Patterns(config, "rank_pattern", where)
        self.alphas = Patterns(config, "alpha_pattern", where)
        self.parameters: dict[str, set[str]] = defaultdict(set)  # by the end of their module
        for name in names_in(config, "target_parameters", where):
            module, _, parameter = name.rpartition(".")
            self.parameters[module].add(parameter)

    def read(self, wrapper: str, factors: Tensors) -> tuple[Target, Update]:
        module = wrapper.replace(_WRAPPED, "")
        parameter = self._parameter(module, wrapper.count(_WRAPPED))
        target = f"{module}.{parameter or 'weight'}"
        matched = target if parameter else module
        names = (_EMBEDDING_A, _EMBEDDING_B) if _EMBEDDING_A in factors else (_A, _B)
        optional = {_MAGNITUDE: "use_dora", _BIAS: "lora_bias"}
        stated = [name for name, flag in optional.items() if self.config.get(flag)]
        expected = {*names, *(stated if self.config.get("r") else factors.keys() & optional)}
        if expected != factors.keys():
            raise RefoldError(
                f"{self.where}: {module} has {listed(sorted(factors))}, and by the config it "
                f"should have {listed(sorted(expected))}."
            )
        alpha = checked_alpha(self.alphas.get(matched, self.config.get(ALPHA)), self.where)
        update = checked_update(module, factors[names[0]], factors[names[1]], alpha)
        rank = self.ranks.get(matched, self.config.get("r", update.rank))
        if parameter and type(rank) is int and 0 < rank < update.rank and not update.rank % rank:
            update = _by_expert(update, rank)
        if update.rank != rank:
            raise RefoldError(
                f"{self.where}: {module} has rank {update.rank}, but the config says "
                f"{rank!r:.40}, so its scale is unknown. Correct r or rank_pattern."
            )
        magnitude, bias = (_vector(module, factors.get(name), update) for name in optional)
        rslora = bool(self.config.get(RSLORA))
        update = replace(update, rslora=rslora, magnitude=magnitude, bias=bias)
        return target, update.transposed() if _EMBEDDING_A in factors else update

    def _parameter(self, module: str, depth: int) -> str | None:
        """Keys leave out the name of a targeted parameter, and nest if a module has several."""
        ends = [*suffixes(module), *([""] if module.endswith("experts") else [])]
        names = _outermost_first({name for end in ends for name in self.parameters.get(end, ())})
        nested = (module + _WRAPPED * level for level in range(len(names)))
        if (
            len(names) > 2
            or depth >= max(1, len(names))
            or any(n not in self.wrappers for n in nested)
        ):
            raise RefoldError(
                f"{self.where}: target_parameters does not show which parameter each of the "
                f"factors of {module} belongs to."
            )
        return names[depth] if names else None


def _outermost_first(parameters: Collection[str]) -> list[str]:
    """PEFT wraps parameters in the order of their definition, in which `down` comes last."""
    return sorted(parameters, key=lambda name: ("down" not in name, name))


def _vector(module: str, tensor: Tensor | None, update: Update) -> Tensor | None:
    if tensor is None:
        return None
    require_weights(module, tensor)
    if len(update.shape) != 2 or tensor.size != update.b.rows:
        raise RefoldError(f"{module}: its magnitude or bias does not have a value for each output.")
    return ops.reshape(tensor, (tensor.size,))


def _by_expert(update: Update, rank: int) -> Update:
    """Expert e's rank j is row e * rank + j of A, but column j * experts + e of B."""
    experts = update.rank // rank
    b = ops.stack([ops.take(update.b, 1, range(e, update.rank, experts)) for e in range(experts)])
    return replace(update, a=ops.reshape(update.a, (experts, rank, update.a.cols)), b=b)


def _side_by_side(update: Update) -> Update:
    """Return a stack's update with its experts side by side: the inverse of `_by_expert`."""
    b = ops.concat(ops.unstack(update.b), 1)
    order = np.arange(b.cols).reshape(-1, update.rank).T.ravel()
    return replace(update, a=ops.matrix(update.a), b=ops.take(b, 1, order))


def _with_kernel(factors: Mapping[str, Tensor | None], kernel: Shape) -> dict[str, Tensor | None]:
    """Return the factors in the shapes that PEFT has for a convolution."""
    ones = (1,) * len(kernel)
    result = dict(factors)
    for name, places in ((_A, kernel), (_B, ones), (_MAGNITUDE, ones)):
        if tensor := factors[name]:
            result[name] = ops.reshape(tensor, (tensor.rows, tensor.cols // prod(places), *places))
    return result


def write_keys(
    updates: Mapping[str, Update],
    saved: Mapping[str, Tensor],
    tokens: Mapping[str, TrainedTokens],
) -> Tensors:
    parameters: dict[str, list[str]] = defaultdict(list)
    for name in updates:
        module, _, parameter = name.rpartition(".")
        parameters[module].append(parameter)
    stored: Tensors = {}
    for name, update in updates.items():
        module, _, parameter = name.rpartition(".")
        wrapper = module + _WRAPPED * _outermost_first(parameters[module]).index(parameter)
        if len(update.shape) == 3:
            update = _side_by_side(update)
        names = (_EMBEDDING_A, _EMBEDDING_B) if update.by_columns else (_A, _B)
        own = update.transposed() if update.by_columns else update
        factors = {names[0]: own.a, names[1]: own.b, _BIAS: own.bias, _MAGNITUDE: own.magnitude}
        factors = _with_kernel(factors, update.kernel) if update.kernel else factors
        stored |= {f"{PREFIX}{wrapper}.{end}": t for end, t in factors.items() if t}
    holder = ".token_adapter" if updates else ""  # which only LoRA puts around trained tokens
    for name, trained in tokens.items():
        stored[f"{PREFIX}{name.rpartition('.')[0]}{holder}.trainable_tokens_delta"] = trained.rows
    for name, tensor in saved.items():
        module, dot, parameter = name.rpartition(".")
        wrappers = _WRAPPED * len(parameters.get(module, ()))
        wrappers += holder + _WRAPPED if f"{module}.weight" in tokens else ""
        stored[f"{PREFIX}{module}{wrappers}{dot}{parameter}"] = tensor
    return stored
