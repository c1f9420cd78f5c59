"""A tiny multimodal model of any wrapper, with transformers' own processor for its inputs."""

import copy
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from refold.catalog import multimodal_of
from tests.families import tiny
from tests.layouts.gguf import home_made
from tests.support.models import torch, transformers


def features(model, inputs):
    """One row for each token that an image becomes."""
    taken = inspect.signature(model.model.get_image_features).parameters
    output = model.model.get_image_features(**{k: v for k, v in inputs.items() if k in taken})
    rows = torch.cat([each.flatten(0, -2) for each in output.pooler_output])
    taps = (torch.cat(tuple(tap)).view_as(rows) for tap in output.get("deepstack_features") or ())
    return torch.cat([rows, *taps], 1)


@dataclass
class Setup:
    kind: str  # the wrapper's model_type
    text: str  # its language model's family
    config: dict  # the rest of its config
    processor: tuple[str, dict]  # a class and its settings
    size: tuple[int, ...]  # of an input that neither side resizes
    embed: Callable = features
    as_run: Callable | None = None  # makes a model compute as llama.cpp does
    accept: tuple[str, ...] = ()  # what refold refuses, where the newest llama.cpp is wrong too
    prepare: Callable = lambda model: model  # gives tensors the values that they need
    targets: str = "all-linear"  # of an adapter
    options: dict = field(default_factory=dict)  # for the call of the processor
    text_changes: dict = field(default_factory=dict)
    tokens: tuple[str, ...] = ()  # that the tokenizer needs beyond the wrapper's own
    converter: Callable | None = lambda folder: None  # fits a folder to llama.cpp's, if that can
    newer: bool = False  # the newer llama.cpp and its converter judge it, in the slow tier

    @property
    def hears(self):
        return len(self.size) == 1

    def stock_config(self):
        text = tiny.config_of(self.text, **self.text_changes).to_dict()
        tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
        settings = tied | copy.deepcopy(self.config)
        return transformers.AutoConfig.for_model(self.kind, text_config=text, **settings)

    def save(self, folder):
        config = self.stock_config()
        kind = multimodal_of(config.to_dict())
        folder.mkdir(parents=True)
        home_made.save_bpe(folder)
        ids = _with_tokens(folder, [*kind.tokens.values(), *self.tokens])
        config.update({key: ids[token] for key, token in kind.tokens.items()})
        torch.manual_seed(0)
        model = tiny.randomized(getattr(transformers, kind.architecture)(config))
        self.prepare(model).save_pretrained(folder)
        name, settings = self.processor
        getattr(transformers, name)(**settings).save_pretrained(folder)
        return folder

    def sample(self):
        generator = np.random.default_rng(0)
        if self.hears:
            return generator.uniform(-0.5, 0.5, self.size).astype(np.float32)
        return generator.integers(0, 256, (*self.size, 3), np.uint8)

    def embeddings(self, model, folder):
        """What a model makes of the sample, which the processor of `folder` prepares."""
        processor = getattr(transformers, self.processor[0]).from_pretrained(folder)
        more = ({"sampling_rate": 16000} if self.hears else {}) | self.options
        with torch.no_grad():
            return self.embed(model, processor([self.sample()], return_tensors="pt", **more))


def load(folder):
    """In float32. It fails if transformers misses a tensor or leaves one unused."""
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, info = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


def _with_tokens(folder, texts):
    tokenizer = home_made.tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(texts)
    tokenizer.save(str(folder / "tokenizer.json"))
    return {text: tokenizer.token_to_id(text) for text in texts}
