"""SentencePiece's own model file."""

from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.documents import read_whole, refuse_impostor
from refold.storage.blob import Blob
from refold.tokenizers.keys import BYTE, CONTROL, SPACE, UNKNOWN, USER_DEFINED
from refold.tokenizers.tokenizer import Algorithm, Tokenizer


def _empty_model() -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto()


def read_sentencepiece(blob: Blob) -> Tokenizer:
    from google.protobuf.message import DecodeError

    model = _empty_model()
    try:
        model.ParseFromString(read_whole(blob))
        tokens = [str(piece.piece) for piece in model.pieces]
    except DecodeError:
        tokens = []
    if not tokens:
        refuse_impostor(blob)
        raise RefoldError(f"{blob.name}: not a SentencePiece model, or a damaged one.")
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    return Tokenizer(
        Algorithm.SENTENCEPIECE if trainer.model_type == trainer.BPE else Algorithm.UNIGRAM,
        tokens,
        [piece.type for piece in model.pieces],
        [piece.score for piece in model.pieces],
        space_prefix=normalizer.add_dummy_prefix,
        trims_spaces=normalizer.remove_extra_whitespaces,
        character_map=normalizer.precompiled_charsmap,
        ids={"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": trainer.unk_id},
        starts=[trainer.bos_id],
    )


def read_xlm_roberta(blob: Blob) -> Tokenizer:
    """Read the file with fairseq's four tokens in place of its first three, and a mask last."""
    tokenizer = read_sentencepiece(blob)
    tokenizer.tokens = ["<s>", "<pad>", "</s>", "<unk>", *tokenizer.tokens[3:], "<mask>"]
    tokenizer.types = [CONTROL, CONTROL, CONTROL, UNKNOWN, *tokenizer.types[3:], CONTROL]
    tokenizer.scores = [0.0] * 4 + tokenizer.scores[3:] + [0.0]
    tokenizer.ids = {"bos": 0, "pad": 1, "eos": 2, "unk": 3, "mask": len(tokenizer.tokens) - 1}
    tokenizer.starts, tokenizer.ends, tokenizer.separates = [0], [2], True
    return tokenizer


def read_t5(blob: Blob, sentinels: int) -> Tokenizer:
    """Read the file and append T5's sentinels, which count down."""
    tokenizer = read_sentencepiece(blob)
    tokenizer.tokens += [f"<extra_id_{number}>" for number in reversed(range(sentinels))]
    tokenizer.types += [CONTROL] * sentinels
    tokenizer.scores += [0.0] * sentinels
    tokenizer.ids["pad"] = 0
    tokenizer.starts, tokenizer.ends, tokenizer.separates = [], [tokenizer.ids["eos"]], False
    return tokenizer


def read_chatglm(blob: Blob) -> Tokenizer:
    """Read the file and append the tokens that only ChatGLM's code names."""
    tokenizer = read_sentencepiece(blob)
    added = ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"]
    added += ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    tokenizer.tokens += added
    tokenizer.types += [CONTROL] * len(added)
    tokenizer.scores += [0.0] * len(added)
    return tokenizer


def write_sentencepiece(tokenizer: Tokenizer) -> bytes:
    tokens, types, scores, ids = tokenizer.tokens, tokenizer.types, tokenizer.scores, tokenizer.ids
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
    normalizer.name, normalizer.add_dummy_prefix = "identity", tokenizer.space_prefix
    normalizer.remove_extra_whitespaces = False
    return bytes(model.SerializeToString())
