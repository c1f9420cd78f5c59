"""Merging adapters into a model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from refold.errors import RefoldError
from refold.job import Job
from refold.lazy import ops
from refold.lazy.codec import BF16, F32, FLOATS, Codec, Scalar, float_named
from refold.lazy.computed import Cast, same_values
from refold.lazy.tally import Tally
from refold.lazy.tensor import Tensor
from refold.lora import fusing, naming
from refold.lora.merge_by_name import StoredNames, in_a_layer, oriented
from refold.lora.merge_config import resized, with_new_head
from refold.lora.merged import CHANGED, SEEN, UPDATED, Merged, bias_update
from refold.model.adapter import Adapter, Target, Update, require_weights
from refold.model.config import TIED
from refold.model.model import Model
from refold.model.roles import BIAS, EMBED, HEAD, WEIGHT, Key
from refold.notes import Notes


class Merge:
    """A model with adapters added to it in turn."""

    def __init__(self, model: Model, job: Job) -> None:
        self.model, self.job = model, job
        self.tensors: dict[Target, Tensor] = dict([*model.tensors.items(), *model.extras.items()])
        self.updates: dict[Target, list[Update]] = defaultdict(list)
        if model.family and HEAD not in self.tensors:
            self.tensors[HEAD] = self.tensors[EMBED]

    def add(self, adapter: Adapter, where: str) -> None:
        names = StoredNames(self.tensors)
        saved = {names.find(target): tensor for target, tensor in adapter.saved.items()}
        if self._is_tied() and EMBED in saved and HEAD not in saved:
            grown = saved[EMBED].shape != self.tensors[EMBED].shape
            if grown or (adapter.origin.config or {}).get("ensure_weight_tying"):
                saved[HEAD] = saved[EMBED]
        for target, tensor in saved.items():
            self._replace(target, tensor, adapter, saved, where)
        updates = {names.find(target): update for target, update in adapter.updates.items()}
        naming.require_matched([t for t in updates if t not in self.tensors], where)
        for target, update in oriented(updates, self.tensors, adapter, where, self.job).items():
            self.updates[target].append(update)
            if update.bias:
                self.updates[self._bias_of(target, where)].append(bias_update(update, update.bias))
        self._warn_of_a_hidden_head([*saved, *updates])

    def _is_tied(self) -> bool:
        return self.model.family is not None and HEAD not in self.model.tensors

    def _warn_of_a_hidden_head(self, changed: list[Target]) -> None:
        """Without roles, a head that is not stored cannot be untied."""
        config = self.model.config
        if self.model.family is None and config.get(TIED) is not False:
            ends = [t for t, held in self.tensors.items() if held.rows == config.get("vocab_size")]
            if len(ends) == 1 and ends[0] in changed:
                text = "If the head is tied to this embedding, it changes too"
                self.job.notes.add("warning", text, str(ends[0]))

    def _replace(
        self,
        target: Target,
        new: Tensor,
        adapter: Adapter,
        saved: Mapping[Target, Tensor],
        where: str,
    ) -> None:
        name, old, note = str(target), self.tensors.get(target), self.job.notes.add
        if old is None:
            if in_a_layer(name) or _sibling(target, WEIGHT) not in saved:
                raise RefoldError(f"{where}: replaces {name}, which this model does not have.")
            note("warning", "Added from the adapter, since the base has no such tensor", name)
            self.tensors[target] = new
            self.model = with_new_head(self.model, name, new, adapter)
            return
        if self.job.reads_values and same_values(old, new):  # PEFT saves frozen embeddings too
            return
        if new.shape != old.shape:
            self.model = resized(self.model, target, old, new, adapter, where, self.job)
        if self.updates.pop(target, None):
            note(
                "warning",
                "A later adapter replaced these whole, with an earlier one's update",
                name,
            )
        note("info", "Replaced by the adapter's own copy", name)
        codec, weights = self._type(old), old.codec in FLOATS or old.codec.quantized
        if weights and isinstance(codec, Scalar) and codec != new.codec:
            require_weights(name, new)
            if not new.codec.exact_in(codec):
                note("lossy", f"Cast {new.codec.name} to {codec.name}, which rounds", name)
            new = Cast(new, codec, name)
        self.tensors[target] = new

    def _bias_of(self, target: Target, where: str) -> Target:
        bias = _sibling(target, BIAS)
        if bias not in self.tensors:
            raise RefoldError(f"{where}: has lora_bias, but {target} has no bias to add it to.")
        return bias

    def _type(self, base: Tensor) -> Codec:
        """What a merge rounds to. Float32 stays: the target decides whether it is deliberate."""
        if base.codec == F32:
            return F32
        own = BF16 if base.codec.quantized else base.codec
        return self.job.options.dtype or float_named(self.job.options.quant) or own

    def _merged(self, target: Target) -> Tensor:
        base, updates = self.tensors[target], self.updates[target]
        merged = partial(
            Merged, codec=self._type(base), name=str(target), reads_values=self.job.reads_values
        )
        if len(base.shape) < 3:
            return merged(base, updates)
        experts = zip(ops.unstack(base), *map(fusing.unstacked, updates), strict=True)
        return ops.stack([merged(one, own) for one, *own in experts])

    def _head_follows(self) -> bool:
        """Whether a tied head got the same changes as the embedding."""
        ours, theirs = self.updates.get(EMBED, []), self.updates.get(HEAD, [])
        pairs = [(self.tensors[EMBED], self.tensors[HEAD])]
        for x, y in zip(ours, theirs, strict=False):
            if x.magnitude or y.magnitude or x.scale != y.scale:
                return False
            pairs += [(x.a, y.a), (x.b, y.b)]
        same = same_values if self.job.reads_values else lambda a, b: a is b
        return len(ours) == len(theirs) and all(same(*pair) for pair in pairs)

    def result(self) -> Model:
        model = self.model
        if self._is_tied() and self._head_follows():
            del self.tensors[HEAD]
            self.updates.pop(HEAD, None)
        elif self._is_tied():
            text = "The adapter changes the embedding and the head differently, so they are untied."
            self.job.notes.add("warning", text)
            model = model.with_facts(tie_word_embeddings=False)
        merged = {target: self._merged(target) for target in self.updates}
        sizes = {str(target): tensor.size for target, tensor in merged.items()}
        self.job.notes.after_run.append(partial(_report, sizes, self.job.notes))
        for target, tensor in merged.items():
            if (stored := self.tensors[target].codec).quantized:
                text = f"Decoded {stored.name} to merge, and rounded to {tensor.codec.name}"
                self.job.notes.add("lossy", text, str(target))
            elif tensor.codec != F32:
                text = f"Merged in float32 and rounded to {tensor.codec.name}"
                self.job.notes.add("lossy", text, str(target))
        everything = self.tensors | merged
        tensors = {key: tensor for key, tensor in everything.items() if isinstance(key, Key)}
        extras = {name: tensor for name, tensor in everything.items() if isinstance(name, str)}
        model = replace(model, tensors=tensors, extras=extras)
        for key in (EMBED, HEAD, _sibling(HEAD, BIAS)):
            if key in tensors and tensors[key].shape[0] != model.facts["vocab_size"]:
                raise RefoldError(f"The adapter resizes the vocabulary, but does not hold {key}.")
        return model


def _sibling(target: Target, part: str) -> Target:
    if isinstance(target, Key):
        return target._replace(part=part)
    return f"{target.rpartition('.')[0]}.{part}"


def _report(sizes: Mapping[str, int], notes: Notes, tally: Tally) -> None:
    """A target may read a value more than once, so each count is scaled to its tensor's size."""
    changed = 0
    for name, size in sizes.items():
        changed += tally[CHANGED, name] * size // max(1, tally[SEEN, name])
        if 2 * tally[CHANGED, name] < tally[UPDATED, name]:
            text = "Rounding swallowed the update of most values (--dtype f32 keeps more of it)"
            notes.add("warning", text, name)
    total = sum(sizes.values())
    notes.add("info", f"The merge changed {changed:,} of {total:,} values in {len(sizes)} tensors.")
    if not any(tally[UPDATED, name] or tally[CHANGED, name] for name in sizes):
        notes.add("warning", "Every update is zero. The adapter may never have been trained.")
