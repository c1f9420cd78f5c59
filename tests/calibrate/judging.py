"""Whole models in transformers, as the judge of what the worker does by parts."""

import refold
from tests.support.models import torch, transformers


def load_whole(source):
    """Any source, decoded by refold and loaded at once."""
    weights = refold.open(source, to="hf", dtype="f32")
    config = transformers.AutoConfig.for_model(**weights.config)
    state = {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32).eval()


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False).logits


def divergence(source, result, ids):
    p, q = (logits_of(model, ids).log_softmax(-1) for model in (source, result))
    return float((p.exp() * (p - q)).sum(-1).mean())


def ids_of(folder, text, length):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
