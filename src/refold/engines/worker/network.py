"""The model as transformers builds it, with lazy weights, and the batches of the text."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from refold.engines.channel import Channel, Message
from refold.engines.worker.lazy import Joined, Lazy, Read, Stored
from refold.engines.worker.refusal import NoClassError, RefusalError
from refold.engines.worker.swap import Swap

_ONLY_FILES = {"trust_remote_code": False, "local_files_only": True}
_SEQUENCE = 512  # tokens, as in llama-imatrix
_SWAP_BUDGET = 512 * 2**20  # for each output
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Network:
    """`task` has the `folder` of the config and the tokenizer, and the stored `tensors`."""

    def __init__(self, channel: Channel, task: Message) -> None:
        self.channel, self.task, self.folder = channel, task, Path(task["folder"])
        self.device = _device(task["device"])
        self.config = _config(self.folder)
        self.names: list[str] = [name for name, _, _ in task["tensors"]]
        self.batch_tokens = 1024 if self.device.type == "cpu" else 8192
        budget = task.get("swap_budget", _SWAP_BUDGET * task.get("outputs", 1))
        if self.device.type == "cuda" and "swap_budget" not in task:
            budget = torch.cuda.mem_get_info(self.device)[0] // 3
        self.swap = Swap(self.folder, budget)
        self.model = self._load()
        self.layers = _layers(self.model)
        head = getattr(self.model.get_output_embeddings(), "weight", None)
        self._head = head.origin if isinstance(head, Lazy) else None

    def reader(self, output: int | None) -> Read:
        """Return what reads the weights of one of the job's outputs, or else of the source."""
        return partial(self._read, output)

    def is_head(self, weight: Lazy) -> bool:
        return weight.origin is self._head

    def name_of(self, weight: Lazy) -> str:
        return self.names[weight.locate(np.zeros(1, int), np.zeros(1, int))[0, 0]]

    def expert_of(self, number: int, offset: int) -> int | None:
        """Return the expert whose weight this is: by its name, or by its place in a stack."""
        name, shape, _ = self.task["tensors"][number]
        if len(shape) == 3:
            return int(offset // (shape[1] * shape[2]))
        numbers = _NUMBER.findall(name)
        return int(numbers[-1]) if numbers[1:] else None

    def sequences(self, least: int = 1) -> torch.Tensor:
        """Return at least so many sequences, spread over the text, cut as llama-imatrix cuts."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **_ONLY_FILES)
        ids = tokenizer(self.task["text"], verbose=False)["input_ids"]
        wanted, needed = self.task["tokens"], self.task["least_tokens"]
        if len(ids) < needed:
            raise RefusalError(
                f"the text has {len(ids):,} tokens, and {needed:,} are needed. Give a longer text"
                + (", or a smaller --tokens." if needed == wanted else ".")
            )
        text_config = self.config.get_text_config()
        context = getattr(text_config, "max_position_embeddings", None) or _SEQUENCE
        wanted = min(wanted, len(ids))
        length = min(_SEQUENCE, wanted // least, context if context > 1 else _SEQUENCE)
        chunks = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
        chunks = chunks[np.arange(wanted // length) * len(chunks) // (wanted // length)]
        if tokenizer("")["input_ids"][:1] == ids[:1]:  # the tokenizer adds it to every text
            chunks[:, 0] = ids[0]
        if chunks.max() >= (rows := len(self.model.get_input_embeddings().weight)):
            raise RefusalError(
                f"the tokenizer gives the id {chunks.max()}, and the model has {rows} tokens."
            )
        return chunks.to(self.device)

    def batches(self, sequences: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(sequences.split(max(1, self.batch_tokens // sequences.shape[1])))

    def _read(self, output: int | None, number: int, rows: Any) -> torch.Tensor:
        answer = self.channel.ask("read", output=output, number=number, rows=rows)
        return torch.from_numpy(answer["values"])

    def _load(self) -> Any:
        source = self.reader(None)
        state = {
            name: Lazy.of(Stored(number, tuple(shape), source), getattr(torch, dtype))
            for number, (name, shape, dtype) in enumerate(self.task["tensors"])
        }
        # A class may write into a vector as it loads, as ZAYA1's router does.
        state |= {name: lazy.fetch() for name, lazy in state.items() if lazy.ndim < 2}
        kind = _model_class(self.config)
        # Only eager attention has every feature. A config cannot name a kernel to fetch.
        capped = any(
            "softcap" in k and v for k, v in self.config.get_text_config().to_dict().items()
        )
        attention = "sdpa" if kind._supports_sdpa and not capped else "eager"
        options = {"attn_implementation": attention, "experts_implementation": "eager"}
        model, loaded = kind.from_pretrained(
            None,
            config=self.config,
            state_dict=state,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(loaded["missing_keys"]):
            raise RefusalError(f"transformers finds no weights for {', '.join(missing[:3])}.")
        for place, name, tensor in _tensors_of(model):
            if isinstance(tensor, Lazy):
                tensor = Lazy(_without_copies(tensor).origin, tensor.twin, self.device)
                place[name] = tensor.fetch() if tensor.ndim < 2 else tensor
            else:
                place[name] = tensor.detach().to(self.device)
        return model.eval()


def _without_copies(tensor: Lazy) -> Lazy:
    origin = tensor.origin
    while isinstance(origin, Joined) and not origin.parts[1:]:
        [part] = origin.parts
        if not part.is_contiguous() or tuple(part.shape) != part.origin.shape:
            break
        origin = part.origin
    return Lazy(origin, tensor.twin, tensor.device)


def _tensors_of(model: Any) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    for module in model.modules():
        for place in (module._parameters, module._buffers):
            yield from ((place, name, t) for name, t in list(place.items()) if t is not None)


def _device(name: str | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name and not present.get(name, True):
        raise RefusalError(f"torch {torch.__version__} finds no {name} device. Give --device cpu.")
    return torch.device(name or next((kind for kind in present if present[kind]), "cpu"))


def _config(folder: Path) -> Any:
    stated, _ = transformers.PretrainedConfig.get_config_dict(folder, local_files_only=True)
    if (kind := stated.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise NoClassError(
            f"transformers {transformers.__version__} has no model of the type {kind!r:.60}, and "
            "a checkpoint's own code never runs. A newer transformers may have it."
        )
    return transformers.AutoConfig.from_pretrained(folder, **_ONLY_FILES)


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config):
            return kind
    for classes in ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_CAUSAL_LM_", ""):
        if type(config) in (mapping := getattr(transformers, f"MODEL_{classes}MAPPING")):
            return mapping[type(config)]
    raise NoClassError(f"transformers has no model for a {type(config).__name__}.")


def _layers(model: Any) -> list[Any]:
    """Return the language model's largest list of modules."""
    lists = [
        each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList)
    ]
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[]))
