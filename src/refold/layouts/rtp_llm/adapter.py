"""The LoRA tensors that RTP-LLM's runtime holds on each rank. They have no form on disk."""

from dataclasses import replace
from typing import NoReturn

from refold.basics.errors import RefoldError
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.rtp_llm import config, names
from refold.lora import fusing
from refold.model.adapter import Adapter, Target, Update
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.mapping.ranks import Sharding
from refold.model.mapping.slots import Slot
from refold.quantize.policy import TypePolicy
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import common_codec
from refold.tensors.tensor import Tensors


def _no_files() -> NoReturn:
    raise RefoldError(
        "RTP-LLM has no file format of its own for adapters, and loads none on a pre-converted "
        "folder. Merge it with --lora, or use --to peft beside an HF folder. "
        "For one rank's tensors, call refold.open(adapter, to='rtp-llm', base=..., tp=N, rank=r)."
    )


class RtpLlmAdapter(Layout[Adapter]):
    name = names.NAME
    summary = "the LoRA tensors of RTP-LLM's runtime, through refold.open only"
    kind = "adapter"
    flags = ("tp",)

    def holds(self, family: Family) -> bool:
        return bool(family.spellings("rtp_llm"))

    def detect(self, source: Source) -> str | None:
        return None

    def open(self, source: Source, job: Job) -> Checkpoint:
        _no_files()

    def read(self, checkpoint: Checkpoint, job: Job) -> Adapter:
        _no_files()

    def write(self, content: Adapter, job: Job) -> Draft:
        fusing.require_plain(content, self.name)
        base, updates = content.base, content.updates
        config.served_as(base)
        found = fusing.touched_slots(names.KERNELS, base, updates, self.name)
        sharding = Sharding(names.split(padded_head=True), base.geometry, job.options.tp)
        stored = (factor.codec for update in updates.values() for factor in (update.a, update.b))
        dtype = job.options.dtype or common_codec(stored)  # folding the scale in may widen B
        policy = TypePolicy(base, job, self.name)
        ranks = []
        for rank in range(job.options.tp):
            tensors: Tensors = {}
            for slot in found:
                update = _share(slot, updates, sharding, rank)
                for suffix, factor in (("lora_A", update.a), ("lora_B", update.b)):
                    entry = Entry(f"{slot.name}.{suffix}", ops.transpose(factor))
                    tensors[entry.name] = policy.store(entry, dtype)
            ranks.append(names.with_rank(tensors, rank))
        return Draft(ranks, _no_files)


def _share(slot: Slot, updates: dict[Target, Update], sharding: Sharding, rank: int) -> Update:
    """Return a rank's A and B, with the scale in B and zeros for an absent q, k or v."""
    by_identity = Job(reads_values=False)  # so that the rank does not depend on equal values
    local = replace(slot, axes=tuple(sharding.geometry[key].axes for key in slot.keys))
    like = next(updates[key] for key in slot.keys if key in updates)
    shares: dict[Target, Update] = {}
    for key, axes in zip(slot.keys, slot.axes, strict=True):
        update = updates.get(key) or fusing.no_update(
            replace(slot, keys=(key,), axes=(axes,)), like
        )
        update = fusing.with_scale(update, 1.0, slot.name, by_identity.notes)
        a, b = (
            sharding.share(key, 1, update.a, rank),
            sharding.share(key, 0, update.b, rank),
        )
        shares[key] = replace(update, a=a, b=b)
    return fusing.fuse(local, shares, by_identity)


LAYOUT = RtpLlmAdapter()
