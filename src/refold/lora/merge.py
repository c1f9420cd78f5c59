"""Merging adapters into a model."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from refold.basics.errors import RefoldError
from refold.catalog.wrappers import loaded_as
from refold.lora import fusing, heads, naming, vocabulary
from refold.lora.merge_by_name import orient_updates
from refold.lora.merge_config import with_new_head, with_new_size, with_text_facts
from refold.lora.merge_tokenizer import with_adapters_tokenizer
from refold.lora.merged import CHANGED, SEEN, UPDATED, Merged, bias_update
from refold.lora.retention import Stored, refuse_lost_update
from refold.lora.stored_names import StoredNames, guessed_traits, in_a_layer, require_found
from refold.model.adapter import Adapter, Target, TrainedTokens, Update, misfit, require_weights
from refold.model.config import TIED
from refold.model.job import Job
from refold.model.layer_names import text_config
from refold.model.model import Change, Model
from refold.model.options import Options
from refold.model.roles import BIAS, EMBED, HEAD, WEIGHT, Key
from refold.model.text_facts import vocabulary_size
from refold.model.traits import Trait
from refold.tensors import ops
from refold.tensors.arrays import count_non_finite
from refold.tensors.codec import BF16, F32, F64, FLOATS, Codec, Scalar, float_named
from refold.tensors.computed import Cast, LateCast, same_values
from refold.tensors.notes import Notes
from refold.tensors.tally import Tally
from refold.tensors.tensor import Tensor
from refold.tokenizers.from_files import token_count
from refold.tokenizers.side_files import TOKENIZER, has_tokenizer

_WITH_A_HEAD = re.compile("CausalLM|LMHead|MaskedLM|ConditionalGeneration")


class Merge:
    """A model with adapters added to it in turn."""

    def __init__(self, model: Model, job: Job) -> None:
        self.model, self.job = model, job
        self.tensors: dict[Target, Tensor] = dict([*model.tensors.items(), *model.extras.items()])
        self.updates: dict[Target, list[Update]] = defaultdict(list)
        self.unrounded: dict[Tensor, Tensor] = {}  # what each new tensor was cast from
        # Rounding to 16 bits on the way to a quantizer would lose a small update.
        self.rounds_late = job.options.quantizes and not job.options.dtype
        if self._is_tied():
            self.tensors[HEAD] = self.tensors[EMBED]
        self.before = dict(self.tensors)

    def add(self, adapter: Adapter, where: str, weight: float = 1.0) -> None:
        """Add an adapter, with its low-rank updates multiplied by `weight`."""
        if trained := heads.with_head_of(self.model, adapter, where):
            self._change_head(trained)
        names = StoredNames(self.tensors, loaded_as(self.model))
        adapter = replace(
            adapter,
            updates=names.resolved(adapter.updates, where),
            saved=names.resolved(adapter.saved, where),
            tokens=names.resolved(adapter.tokens, where),
        )
        if weight != 1:
            adapter = _apply_weight(adapter, weight, self.job.notes)
        if self._is_tied():
            adapter = self._with_both_ends(adapter)
        size = vocabulary_size(self.model)
        replaced = [t for t, new in adapter.saved.items() if self._replace(t, new, adapter, where)]
        if size:
            self._resize_vocabulary(size, adapter, where)
        self._replace_tokens(adapter.tokens, where)
        if lost := [target for target in adapter.updates if target not in self.tensors]:
            require_found(lost, [*self.tensors, *naming.hf_names(self.model)], where)
        updates = orient_updates(adapter.updates, self.tensors, adapter, where, self.job)
        for target, update in updates.items():
            self.updates[target].append(update)
            if update.bias:
                self.updates[self._bias_of(target, where)].append(bias_update(update, update.bias))
        config = adapter.origin.config or {}
        if not config.get("ensure_weight_tying"):
            self._refuse_hidden_head(
                [*updates, *(replaced if config.get("modules_to_save") else ())]
            )
        self.model = with_adapters_tokenizer(self.model, adapter.files, where, self.job.notes)

    def _change_head(self, trained: Model) -> None:
        for key in [t for t in self.tensors if isinstance(t, Key) and t not in trained.tensors]:
            del self.tensors[key]
            self.updates.pop(key, None)
            if key in self.model.tensors:
                self.job.notes.add("lossy", "Left out, since the adapter brings a head", str(key))
        self.model = trained

    def _with_both_ends(self, adapter: Adapter) -> Adapter:
        """Return the adapter with what PEFT saves once for a tied embedding and head, twice."""
        config, saved, tokens = adapter.origin.config or {}, dict(adapter.saved), adapter.tokens
        for end, other in ((EMBED, HEAD), (HEAD, EMBED)):
            if end in saved and other not in saved:
                frozen = not config.get("modules_to_save") or end in (*adapter.updates, *tokens)
                resized = saved[end].shape != self.tensors[end].shape
                if (frozen and resized) or (end == EMBED and config.get("ensure_weight_tying")):
                    saved[other] = saved[end]
        shared: dict[Target, TrainedTokens] = {HEAD: tokens[EMBED]} if EMBED in tokens else {}
        return replace(adapter, saved=saved, tokens=shared | tokens)

    def _resize_vocabulary(self, old: int, adapter: Adapter, where: str) -> None:
        """Bring the tensors that the adapter lacks to the size of its vocabulary."""
        stated = vocabulary_size(self.model) or old
        size, notes = vocabulary.implied_size(adapter, stated), self.job.notes
        if size == old:
            return
        self.model = with_text_facts(self.model, vocab_size=size)
        notes.add("info", f"The vocabulary is now the adapter's, of {size:,} tokens.")
        if not has_tokenizer(adapter.files) and 0 < (count := token_count(self.model.files)) < size:
            notes.refuse(
                TOKENIZER,
                f"{where}: was trained with {size:,} tokens, and the model's tokenizer has "
                f"{count:,}, so it would never give the others. Save the run's tokenizer beside "
                "the adapter. If the new rows are only padding, nothing is lost.",
            )
        done: dict[Tensor, Tensor] = {}  # a tied head stays the same tensor
        for target in vocabulary.vocabulary_tensors(self.model, self.tensors, old):
            table = self._settle_updates(target)
            if table not in done:
                floats = self._in_floats(table, str(target))
                done[table] = vocabulary.resize_rows(floats, size, self.job.reads_values)
            self.tensors[target] = done[table]
            trained = adapter.tokens[target].ids if target in adapter.tokens else ()
            if set(range(old, size)).difference(trained):
                text = "The adapter lacks rows for new tokens, which got the mean of the old ones"
                notes.caveat("new_tokens", text, str(target))

    def _replace_tokens(self, tokens: Mapping[Target, TrainedTokens], where: str) -> None:
        present = {target: trained for target, trained in tokens.items() if target in self.tensors}
        # A tied head that is not stored follows the embedding.
        absent = (target for target in tokens if target not in present)
        lost = [t for t in absent if not present or Trait.HEAD not in guessed_traits(t)]
        require_found(lost, self.tensors, where)
        done: dict[tuple[Tensor, TrainedTokens], Tensor] = {}
        for target, trained in present.items():
            name, table = str(target), self._settle_updates(target)
            if table.shape[1:] != trained.rows.shape[1:] or max(trained.ids) >= table.rows:
                needed = (max(table.rows, max(trained.ids) + 1), trained.rows.cols)
                raise RefoldError(f"{where}: {misfit(name, needed, table.shape, True)}")
            if self.job.reads_values and count_non_finite(trained.rows.array()):
                raise RefoldError(f"{where}: its trained rows of {name} are NaN or infinite.")
            if (table, trained) not in done:
                floats = self._in_floats(table, name)
                typed = replace(trained, rows=self._cast_like(table, trained.rows, name))
                done[table, trained] = vocabulary.with_tokens(floats, typed)
            self.tensors[target] = done[table, trained]
            self.job.notes.add("info", f"Replaced the rows of {len(trained.ids):,} tokens", name)

    def _settle_updates(self, target: Target) -> Tensor:
        """Return a tensor with the updates of earlier adapters in it, so that its rows can move."""
        if self.updates.get(target):
            self.tensors[target], _ = self._add_updates(target)
            del self.updates[target]
        return self.tensors[target]

    def _in_floats(self, table: Tensor, name: str) -> Tensor:
        return self._cast_like(table, table, name)

    def _cast_like(self, old: Tensor, new: Tensor, name: str) -> Tensor:
        """Return `new` in the type that a merge into `old` has."""
        codec = type_of_sum(old.codec, self.job.options)
        if not (old.codec in FLOATS or old.codec.quantized) or codec == new.codec:
            return new
        require_weights(name, new)
        if not new.codec.exact_in(codec) and not self.rounds_late:
            verb = "Decoded" if new.codec.quantized else "Cast"
            self.job.notes.add(
                "lossy", f"{verb} {new.codec.name} to {codec.name}, which rounds", name
            )
        rounded = (LateCast if self.rounds_late else Cast)(new, codec, name)
        self.unrounded[rounded] = new
        return rounded

    def _is_tied(self) -> bool:
        model = self.model
        return bool(model.family and model.geometry.get(HEAD)) and HEAD not in model.tensors

    def _refuse_hidden_head(self, changed: Collection[Target]) -> None:
        """Refuse to change an embedding that may be the head too: without roles, it stays tied."""
        config, size = self.model.config, vocabulary_size(self.model)
        classes = str(config.get("architectures") or "CausalLM")
        tied = config.get(TIED, text_config(config).get(TIED)) is not False
        if self.model.family is None and tied and _WITH_A_HEAD.search(classes):
            ends = [target for target, held in self.tensors.items() if held.rows == size]
            if len(ends) == 1 and ends[0] in changed:
                self.job.notes.refuse(
                    TIED,
                    f"The adapter changes {ends[0]} and not the head, which is tied to it and "
                    "would change too. refold cannot untie an architecture that it does not know. "
                    "Keep the adapter apart, or merge it into a copy that stores its own head.",
                )

    def _replace(self, target: Target, new: Tensor, adapter: Adapter, where: str) -> bool:
        """Put an adapter's whole tensor in place, and return whether that changes anything."""
        name, old, notes = str(target), self.tensors.get(target), self.job.notes
        if old is None:
            if in_a_layer(name) or _sibling(target, WEIGHT) not in adapter.saved:
                raise RefoldError(f"{where}: replaces {name}, which this model does not have.")
            text = "Added from the adapter, since the base has no such tensor"
            notes.add("warning", text, heads.hf_name(self.model, target))
            self.tensors[target] = new
            self.model = with_new_head(self.model, name, new, adapter)
            return True
        first = self.before.get(target, old)
        # PEFT saves frozen embeddings too, which must not undo an earlier adapter's work.
        if self.job.reads_values and any(same_values(held, new) for held in {old, first}):
            return False
        if new.shape != old.shape:
            self.model = with_new_size(self.model, target, old, new, adapter, where)
        if (self.updates.pop(target, None) or old is not first) and self.job.reads_values:
            text = (
                "A later adapter replaces whole tensors that an earlier one changed. That is right "
                "only if it was trained on the earlier merge. Otherwise give it to --lora first"
            )
            notes.refuse("modules_to_save", text, name)
        notes.add("info", "Replaced by the adapter's own copy", name)
        self.tensors[target] = self._cast_like(old, new, name)
        return True

    def _bias_of(self, target: Target, where: str) -> Target:
        bias = _sibling(target, BIAS)
        if bias not in self.tensors:
            raise RefoldError(f"{where}: has lora_bias, but {target} has no bias to add it to.")
        return bias

    def _add_updates(self, target: Target) -> tuple[Tensor, Tensor]:
        """Return a tensor with its updates in the type of the merge, and the same unrounded."""
        base, updates = self.tensors[target], self.updates[target]
        codec, name = type_of_sum(base.codec, self.job.options), str(target)
        stacked = len(base.shape) > 2 and not updates[0].kernel
        parts = [(ops.reshape(base, updates[0].shape) if updates[0].kernel else base, updates)]
        if stacked:
            experts = zip(ops.unstack(base), *map(fusing.unstack_update, updates), strict=True)
            parts = [(one, own) for one, *own in experts]
        sums = [Merged(matrix, own, F32, name, self.job.reads_values) for matrix, own in parts]

        def whole(matrices: Sequence[Tensor]) -> Tensor:
            return ops.stack(matrices) if stacked else ops.reshape(matrices[0], base.shape)

        if self.rounds_late and codec not in (F32, F64):
            return whole([LateCast(each, codec, name) for each in sums]), whole(sums)
        return whole([each.in_type(codec) for each in sums]), whole(sums)

    def _head_follows(self) -> bool:
        """Return whether a tied head got the same changes as the embedding."""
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
        sums = {target: self._add_updates(target) for target in self.updates}
        merged = {target: tensor for target, (tensor, _) in sums.items()}
        sizes = {str(target): tensor.size for target, tensor in merged.items()}
        if sizes:
            self.job.notes.after_run.append(partial(_report_counts, sizes, self.job))
        for target, tensor in merged.items():
            stored = self.tensors[target].codec
            step = f"Decoded {stored.name} to merge," if stored.quantized else "Merged in float32"
            final = "only to the output's type" if self.rounds_late else f"to {tensor.codec.name}"
            if stored.quantized or tensor.codec != F32:
                self.job.notes.add("lossy", f"{step} and rounded {final}", str(target))
        everything = self.tensors | merged
        tensors = {key: tensor for key, tensor in everything.items() if isinstance(key, Key)}
        extras = {name: tensor for name, tensor in everything.items() if isinstance(name, str)}
        exact = self.unrounded | dict(sums.values())
        changes = {
            tensor: Change(old, exact.get(tensor, tensor))
            for target, tensor in everything.items()
            if (old := self.before.get(target, tensor)) is not tensor and old.shape == tensor.shape
        }
        if self.job.reads_values and not self.rounds_late:  # no need to write it, to see that
            own = ((str(t), tensor) for t, tensor in everything.items() if tensor in changes)
            refuse_lost_update((Stored(n, changes[t], t) for n, t in own), self.job.notes)
        return replace(model, tensors=tensors, extras=extras, merged=model.merged | changes)


def type_of_sum(stored: Codec, options: Options) -> Scalar:
    """Return the type that a merge or an average rounds to. F32 stays, for the target to judge."""
    if stored == F32:
        return F32
    own = stored if isinstance(stored, Scalar) else BF16
    return options.dtype or float_named(options.quant) or own


def _apply_weight(adapter: Adapter, weight: float, notes: Notes) -> Adapter:
    """Return the adapter with its scale multiplied, as PEFT's `rescale_adapter_scale` does it."""
    magnitudes = [target for target, update in adapter.updates.items() if update.magnitude]
    for target in (*adapter.saved, *adapter.tokens, *magnitudes):
        text = "The weight does not apply to whole tensors, trained tokens or DoRA's magnitudes"
        notes.add("warning", text, str(target))
    updates = {t: replace(u, alpha=u.alpha * weight) for t, u in adapter.updates.items()}
    return replace(adapter, updates={t: u for t, u in updates.items() if weight or u.magnitude})


def _sibling(target: Target, part: str) -> Target:
    if isinstance(target, Key):
        return target._replace(part=part)
    return f"{target.rpartition('.')[0]}.{part}"


def _report_counts(sizes: Mapping[str, int], job: Job, tally: Tally) -> None:
    """Say how many values changed. Each count is scaled, as a target may read a value twice."""
    if not any(tally[UPDATED, name] or tally[CHANGED, name] for name in sizes):
        job.notes.add("warning", "Every update is zero. The adapter may never have been trained.")
    if not job.options.quantizes:  # a quantizer may put them back
        changed = sum(
            tally[CHANGED, n] * size // max(1, tally[SEEN, n]) for n, size in sizes.items()
        )
        counts = f"{changed:,} of {sum(sizes.values()):,} values in {len(sizes)} tensors"
        job.notes.add("info", f"The merge changed {counts}.")
