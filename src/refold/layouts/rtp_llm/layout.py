"""`rtp-llm`: each rank's tensors as RTP-LLM holds them in memory, its "ft style" checkpoint."""

from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers.documents import json_file
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import read_set
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.resolve_config import describe
from refold.layouts.rtp_llm import config, files, int8, names
from refold.layouts.rtp_llm.names import EMBEDDING, FINAL_BIAS, LM_HEAD, NAME, QK_NORM, QKV, SLOPES
from refold.model.config import TIED
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import Entry, assemble, disassemble, require_roles_only
from refold.model.mapping.ranks import Split
from refold.model.model import Model, Origin
from refold.model.options import Options
from refold.model.parts.positions import ALIBI
from refold.model.roles import HEAD
from refold.model.rows import only
from refold.model.spelling import Spelling
from refold.quantize.policy import TypePolicy
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import BF16, F16, F32, FLOATS, Scalar
from refold.tensors.computed import Cast
from refold.tensors.leaves import InMemory, Zeros
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor, Tensors
from refold.tokenizers.side_files import carried_files, side_files

FUSE_W13, FP32_HEAD = "fuse_w13", "enable_fp32_lm_head"
_ACT_TYPES = {BF16: "BF16", F16: "FP16", F32: "FP32"}
_SERVER = "python -m rtp_llm.start_server"
# Vectors that RTP-LLM splits by head, which leaves them the shape [1, n].
_BY_HEAD = (f"{QKV}.bias", f"{QKV}.weight_only_quant_scale", QK_NORM)


class RtpLlm(Layout[Model]):
    name = NAME
    summary = "RTP-LLM's pre-converted checkpoint, with files for each rank"
    flags = ("tp", "max_shard_size")
    companion_files = (files.DONE,)
    settings = (FUSE_W13, FP32_HEAD)
    normalizes_head = True

    def holds(self, family: Family) -> bool:
        return bool(family.spellings("rtp_llm"))

    def spellings(self, family: Family) -> list[Spelling]:
        return [
            replace(each, rows=only(names.table(family, each.rows, True), family.roles))
            for each in family.spellings("rtp_llm")
        ]

    def detect(self, source: Source) -> str | None:
        named = source.file
        if (
            named
            and named not in (files.INDEX, hf_folder.CONFIG)
            and not files.PART.fullmatch(named)
        ):
            return None
        return f"{files.INDEX} has {files.MARKER}" if files.is_marked(source) else None

    def open(self, source: Source, job: Job) -> Checkpoint:
        weights = read_set(source.folder, files.INDEX)
        for warning in weights.warnings:
            job.notes.add("warning", warning)
        ranks = files.by_rank(weights, source.folder.name)
        # Its total_size counts headers too, so it is not one to check against the tensors.
        weights = replace(weights, index={**(weights.index or {}), "metadata": {}})
        return Checkpoint(source, ranks, config.native_config(source), weights)

    def describe(self, source: Source, job: Job) -> Model:
        checkpoint = self.open(source, job)
        return _describe_model(checkpoint, _by_name(checkpoint.ranks[0]), job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        ranks = [_by_name(stored) for stored in checkpoint.ranks]
        model = _describe_model(checkpoint, ranks[0], job)
        served = config.served_as(model)
        for rank, stored in enumerate(ranks):
            for name, expected in _derive_tensors(model, BF16, rank, len(ranks)).items():
                _check_derived(name, rank, stored.pop(name, None), expected, job)
        table = names.table(model.known_family, served.rows, _has_w13(ranks[0]))
        model = assemble(model, table, int8.unpack_kernels(ranks), _stored_split(model, ranks))
        return replace(model, widened=frozenset({HEAD} & model.tensors.keys()))

    def joined(self, checkpoint: Checkpoint, job: Job) -> Tensors:
        """Join the ranks in the generation that they are stored in, whatever the config says."""
        if len(checkpoint.ranks) == 1:
            return checkpoint.ranks[0]
        model, fused = self.read(checkpoint, job), _has_w13(_by_name(checkpoint.ranks[0]))
        wide_head = HEAD in model.tensors and model.tensors[HEAD].codec == F32
        [whole] = _ranks(model, Job(Options(set={FUSE_W13: fused, FP32_HEAD: wide_head})))
        return names.with_rank(whole, 0)

    def write(self, content: Model, job: Job) -> Draft:
        require_roles_only(content, NAME)
        if job.precision:
            raise RefoldError("RTP-LLM computes in one type, so give --dtype, not --precision.")
        served, keeps_int8 = config.served_as(content), _keeps_int8(content, job.options)
        dtype, by_name = _compute_type(content, job.options), _ranks(content, job)
        native = config.write_config(content, dtype, by_name[0], job.notes)
        ranks = [names.with_rank(stored, rank) for rank, stored in enumerate(by_name)]
        if dtype == F32:
            job.notes.add(
                "warning",
                "RTP-LLM computes a float32 model in float16 unless it is started with "
                "ACT_TYPE=FP32. For 16-bit weights, give --dtype.",
            )

        def output() -> list[OutputFile]:
            _refuse_repeated_heads(content.facts["num_key_value_heads"], len(ranks), job.notes)
            # Keys hold the expert rank too, so the engine must refuse another EP_SIZE.
            environment = dict.fromkeys(("TP_SIZE", "EP_SIZE", "WORLD_SIZE"), str(len(ranks)))
            environment["ACT_TYPE"] = _ACT_TYPES[dtype]
            settings = " ".join(f"{key}={value}" for key, value in environment.items())
            line = f'CHECKPOINT_PATH="$PWD" MODEL_TYPE={served.name} {settings} {_SERVER}'
            job.notes.add("info", f"Serve it with RTP-LLM v0.2.0, from its folder: {line}")
            return [
                *files.weight_files(ranks, environment, job.options.max_shard_size),
                json_file(hf_folder.CONFIG, native),
                *([plain_file(int8.MARKER_FILE, b"[llama]\n")] if keeps_int8 else []),
                *carried_files(content, NAME, job),
            ]

        return Draft(ranks, output)


def _refuse_repeated_heads(heads: int, ranks: int, notes: Notes) -> None:
    if 1 < heads < ranks:
        notes.refuse(
            "num_key_value_heads",
            f"RTP-LLM v0.2.0 does not load {heads} key/value heads on {ranks} ranks: it repeats a "
            f"head only if there is just one. Give --tp {heads}.",
        )


def _ranks(model: Model, job: Job) -> list[Tensors]:
    """Return each rank's tensors, without the ranks in their keys."""
    count, fused = job.options.tp, job.setting(FUSE_W13, True, (True, False))
    wide_head = job.setting(FP32_HEAD, False, (True, False))
    keeps_int8, dtype = _keeps_int8(model, job.options), _compute_type(model, job.options)
    table, policy = (
        names.table(model.known_family, config.served_as(model).rows, fused),
        TypePolicy(model, job, NAME),
    )
    ranks: list[Tensors] = []
    for entries in disassemble(model.with_head(), table, NAME, names.split(count > 1), count):
        stored: Tensors = {}
        for entry in entries:
            if keeps_int8 and entry.name.endswith(int8.KERNEL):
                stored |= int8.pack_kernel(entry.name, entry.tensor)
            elif wide_head and entry.keys == (HEAD,):
                stored[entry.name] = _wide_head(entry, dtype, HEAD in model.tensors, policy)
            else:
                stored[entry.name] = policy.store(entry, dtype)
        stored |= _derive_tensors(model, dtype, len(ranks), count)
        ranks.append({name: _reshape_stored(name, t, model, count) for name, t in stored.items()})
    return ranks


def _by_name(stored: Tensors) -> Tensors:
    """Return the tensors without the ranks in each key, and with vectors as vectors."""
    return {
        names.parse_key(key)[2]: ops.reshape(t, (t.size,)) if key.endswith(_BY_HEAD) else t
        for key, t in stored.items()
    }


def _reshape_stored(name: str, tensor: Tensor, model: Model, ranks: int) -> Tensor:
    if ranks > 1 and name.endswith(_BY_HEAD):
        return ops.reshape(tensor, (1, tensor.size))
    if name.endswith(QK_NORM):
        width = model.facts["head_dim"]
        return ops.reshape(tensor, (tensor.size // width, width))
    return tensor


def _describe_model(checkpoint: Checkpoint, first_rank: Tensors, job: Job) -> Model:
    source, native = checkpoint.source, checkpoint.config
    if native is not None:
        stated, guesses = config.read_config(
            native, first_rank, f"{source.folder.name}: its config"
        )
        model = describe(stated, job, guesses, complete="dim" not in native)
    elif job.base and job.base.described:
        model = describe({}, job, {TIED: False})
    else:
        raise RefoldError(f"{source.folder.name}: has no config.json. Give one with --base.")
    return replace(model, files=side_files(source, own=[files.DONE]), origin=Origin(NAME, native))


def _has_w13(stored: Tensors) -> bool:
    return f"layers.0.{names.W13}{int8.KERNEL}" in stored


def _stored_split(model: Model, ranks: list[Tensors]) -> Split:
    """Data parallelism alone pads the head too."""
    embedding, head = ranks[0].get(EMBEDDING), ranks[0].get(LM_HEAD)
    if len(ranks) > 1 and embedding and embedding.cols == model.facts["hidden_size"]:
        return names.WHOLE_VOCABULARY
    return names.split(
        len(ranks) > 1 or (head is not None and head.rows != model.facts["vocab_size"])
    )


def _keeps_int8(model: Model, options: Options) -> bool:
    return not options.dtype and int8.is_smoothquant(model)


def _compute_type(model: Model, options: Options) -> Scalar:
    """Return the type of every float but the head. The engine casts nothing as it loads."""
    if _keeps_int8(model, options):
        return F16  # beside int8 kernels it computes in this, whatever it is told
    source = model.main_codec
    dtype = options.dtype or (source if isinstance(source, Scalar) else BF16)
    return dtype if dtype in _ACT_TYPES else F32


def _wide_head(entry: Entry, dtype: Scalar, untied: bool, policy: TypePolicy) -> Tensor:
    """Rounded as the embedding is before it is widened, so that a tied head stays equal to it."""
    if entry.tensor.codec == F32 and (dtype == F32 or (untied and not policy.job.options.dtype)):
        return entry.tensor
    narrow = policy.store(entry, dtype)
    return narrow if dtype == F32 else Cast(narrow, F32, entry.name)


def _derive_tensors(model: Model, dtype: Scalar, rank: int, ranks: int) -> Tensors:
    """Return what the engine wants stored although the config implies it."""
    derived: Tensors = {FINAL_BIAS: Zeros((model.facts["hidden_size"],), dtype)}
    if ALIBI in model.known_family.parts:
        heads = model.facts["num_attention_heads"]
        regular = 1 << heads.bit_length() - 1  # further heads get slopes between the regular ones
        steps = np.concatenate([np.arange(regular) + 1.0, np.arange(heads - regular) + 0.5])
        slopes = np.exp2(-8 * steps / regular).astype(np.float32)
        derived[SLOPES] = InMemory(np.array_split(slopes, ranks)[rank])
    return derived


def _check_derived(name: str, rank: int, stored: Tensor | None, expected: Tensor, job: Job) -> None:
    if stored is None:
        return
    job.notes.add("info", "Left out, since a loader works them out", name)
    same = stored.shape == expected.shape and stored.codec in FLOATS
    if same and job.reads_values:
        same = np.allclose(stored.array(F32.dtype), expected.array(F32.dtype), rtol=1e-2, atol=0)
    if not same:
        raise RefoldError(
            f"{name} of rank {rank} is not what the config implies, and the model has no place "
            "for other values."
        )


LAYOUT = RtpLlm()
