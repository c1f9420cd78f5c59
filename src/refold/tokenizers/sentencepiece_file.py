"""SentencePiece's tokenizer.model."""

from collections.abc import Mapping, Sequence
from typing import Any

from refold.containers.documents import read_whole, refuse_impostor
from refold.errors import RefoldError
from refold.job import Job
from refold.storage.blob import Blob
from refold.tokenizers.keys import BYTE, CONTROL, SENTENCEPIECE, SPACE, UNKNOWN, USER_DEFINED
from refold.tokenizers.vocabulary import Vocabulary


def _empty_model() -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto()


def read_sentencepiece(blob: Blob, job: Job) -> Vocabulary:
    from google.protobuf.message import DecodeError

    model = _empty_model()
    try:
        model.ParseFromString(read_whole(blob))
        tokens: list[str | None] = [str(piece.piece) for piece in model.pieces]
    except DecodeError:
        tokens = []
    if not tokens:
        refuse_impostor(blob)
        raise RefoldError(f"{blob.name}: not a SentencePiece model, or a damaged one.")
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    unlike = {
        "is not a BPE model": trainer.model_type != trainer.BPE,
        "normalizes text": normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces,
        "has no byte tokens": not trainer.byte_fallback,
    }
    if ways := [way for way, holds in unlike.items() if holds]:
        job.notes.add(
            "warning",
            f"llama.cpp will tokenize some text differently: the tokenizer {' and '.join(ways)}.",
        )
    return Vocabulary(
        SENTENCEPIECE,
        tokens,
        [piece.type for piece in model.pieces],
        [piece.score for piece in model.pieces],
        space_prefix=normalizer.add_dummy_prefix,
        ids={"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": trainer.unk_id},
        adds_bos=True,
    )


def write_sentencepiece(
    tokens: Sequence[str],
    types: Sequence[int],
    scores: Sequence[float],
    ids: Mapping[str, int],
    space_prefix: bool,
) -> bytes:
    model, unknown = _empty_model(), ids.get("unk", 0)
    for number, (token, kind, score) in enumerate(zip(tokens, types, scores, strict=True)):
        # The library insists on exactly one unknown piece.
        kind = UNKNOWN if number == unknown else CONTROL if kind == UNKNOWN else kind
        text = token.replace(" ", SPACE) if kind == USER_DEFINED else token
        model.pieces.add(piece=text, score=score, type=kind)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    trainer.model_type, trainer.vocab_size = trainer.BPE, len(tokens)
    trainer.byte_fallback = BYTE in types
    for name in ("unk", "bos", "eos", "pad"):
        setattr(trainer, f"{name}_id", ids.get(name, unknown if name == "unk" else -1))
        if name in ids:
            setattr(trainer, f"{name}_piece", tokens[ids[name]])
    normalizer.name, normalizer.add_dummy_prefix = "identity", space_prefix
    normalizer.remove_extra_whitespaces = False
    return bytes(model.SerializeToString())
