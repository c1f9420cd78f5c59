"""Chat formats, in the fields that MLC builds a prompt from, under MLC's names for them."""

from dataclasses import dataclass

from refold.containers.documents import Document
from refold.tokenizers.mlc import Tokenizer


@dataclass(frozen=True)
class Conversation:
    """A prompt is `system`, then for each turn its role, `after_role`, its text and its end."""

    system: str = "{system_message}"
    system_message: str = ""
    roles: tuple[str, str] = ("", "")  # the user's and the assistant's
    after_role: str = ""
    after_last_role: str | None = None  # where the reply starts, if not `after_role`
    ends: tuple[str, ...] = ("",)  # one for both roles, or one for each
    stops: tuple[str, ...] = ()
    starts_with_bos: bool | None = None  # None leaves it to the tokenizer
    system_opens_turn: bool = False  # the first turn then needs no role

    def document(self, name: str, tokenizer: Tokenizer, bos: list[int], eos: list[int]) -> Document:
        stop_ids = [number for s in self.stops if (number := tokenizer.id_of(s)) is not None]
        with_bos = tokenizer.adds_bos if self.starts_with_bos is None else self.starts_with_bos
        before_reply = self.after_role if self.after_last_role is None else self.after_last_role
        return {
            "name": name,
            "system_template": self.system,
            "system_message": self.system_message,
            "system_prefix_token_ids": bos if with_bos and bos else None,
            "add_role_after_system_message": not self.system_opens_turn,
            "roles": dict(zip(("user", "assistant"), self.roles, strict=True)),
            "role_templates": {
                role: f"{{{role}_message}}" for role in ("user", "assistant", "tool")
            },
            "messages": [],
            "seps": list(self.ends),
            "role_content_sep": self.after_role,
            "role_empty_sep": before_reply,
            "stop_str": list(self.stops),
            "stop_token_ids": list(dict.fromkeys([*eos, *stop_ids])),
            "function_string": "",
            "use_function_calling": False,
        }


PLAIN = "LM"
_HELPFUL = "You are a helpful assistant."
_CHATML = Conversation(
    system="<|im_start|>system\n{system_message}<|im_end|>\n",
    system_message=_HELPFUL,
    roles=("<|im_start|>user", "<|im_start|>assistant"),
    after_role="\n",
    ends=("<|im_end|>\n",),
    stops=("<|im_end|>",),
)
_HEADER = "<|start_header_id|>{}<|end_header_id|>"
_DEEPSEEK_ROLES = ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>")  # with full-width bars
_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"

CONVERSATIONS = {
    PLAIN: Conversation(),
    "chatml": _CHATML,
    "qwen2": _CHATML,
    "llama-2": Conversation(
        system="[INST] <<SYS>>\n{system_message}\n<</SYS>>\n\n",
        system_message=_HELPFUL,
        roles=("<s>[INST]", "[/INST]"),
        after_role=" ",
        after_last_role="",
        ends=(" ", " </s>"),
        stops=("[INST]",),
        starts_with_bos=True,
        system_opens_turn=True,
    ),
    "llama-3": Conversation(
        system=_HEADER.format("system") + "\n\n{system_message}<|eot_id|>",
        system_message=_HELPFUL,
        roles=(_HEADER.format("user"), _HEADER.format("assistant")),
        after_role="\n\n",
        ends=("<|eot_id|>",),
        stops=("<|eot_id|>", "<|end_of_text|>"),
        starts_with_bos=True,
    ),
    "mistral_default": Conversation(
        system="[INST] {system_message}",
        roles=("[INST]", "[/INST]"),
        after_role=" ",
        after_last_role="",
        ends=(" ", "</s>"),
        stops=("</s>",),
        starts_with_bos=True,
        system_opens_turn=True,
    ),
    "gemma_instruction": Conversation(
        roles=("<start_of_turn>user", "<start_of_turn>model"),
        after_role="\n",
        ends=("<end_of_turn>\n",),
        stops=("<end_of_turn>",),
        starts_with_bos=True,
    ),
    "phi-2": Conversation(
        roles=("Instruct", "Output"),
        after_role=": ",
        after_last_role=":",
        ends=("\n",),
        stops=("<|endoftext|>",),
    ),
    "phi-3": Conversation(
        system="<|system|>\n{system_message}<|end|>\n",
        system_message=_HELPFUL,
        roles=("<|user|>", "<|assistant|>"),
        after_role="\n",
        ends=("<|end|>\n",),
        stops=("<|end|>", "<|endoftext|>"),
    ),
    "llama-4": Conversation(
        system="<|header_start|>system<|header_end|>\n\n{system_message}<|eot|>",
        system_message=_HELPFUL,
        roles=("<|header_start|>user<|header_end|>", "<|header_start|>assistant<|header_end|>"),
        after_role="\n\n",
        ends=("<|eot|>",),
        stops=("<|eot|>", "<|eom|>"),
        starts_with_bos=True,
    ),
    "ministral3": Conversation(
        system="[SYSTEM_PROMPT]{system_message}[/SYSTEM_PROMPT]",
        system_message=_HELPFUL,
        roles=("[INST]", "[/INST]"),
        ends=("", "</s>"),
        stops=("</s>",),
        starts_with_bos=True,
    ),
    "deepseek_v2": Conversation(
        roles=("User", "Assistant"),
        after_role=": ",
        after_last_role=":",
        ends=("\n\n", _DEEPSEEK_END),
        stops=(_DEEPSEEK_END,),
        starts_with_bos=True,
    ),
    "deepseek_v3": Conversation(
        roles=_DEEPSEEK_ROLES,
        ends=("", _DEEPSEEK_END),
        stops=(_DEEPSEEK_END,),
        starts_with_bos=True,
    ),
    "olmo2": Conversation(
        system="<|system|>\n{system_message}\n",
        system_message=_HELPFUL,
        roles=("<|user|>", "<|assistant|>"),
        after_role="\n",
        ends=("\n", "<|endoftext|>\n"),
        stops=("<|endoftext|>",),
        starts_with_bos=True,
    ),
}


# What a chat template holds if it writes each format, the most particular first. None stands for
# formats that share another's markers and that MLC is not told of here.
_MARKERS: dict[tuple[str, ...], str | None] = {
    ("<|im_sep|>",): None,
    ("[SYSTEM_PROMPT]", "[INST]"): "ministral3",
    ("<|header_start|>", "<|eot|>"): "llama-4",
    (*_DEEPSEEK_ROLES, "thinking"): None,  # from V3.1 on, a reply starts with a mark for that
    _DEEPSEEK_ROLES: "deepseek_v3",
    ("<|im_start|>", "<|im_end|>"): "chatml",
    ("<|start_header_id|>", "<|eot_id|>"): "llama-3",
    ("<<SYS>>", "[INST]"): "llama-2",
    ("[INST]", "[/INST]"): "mistral_default",
    ("<start_of_turn>", "<end_of_turn>"): "gemma_instruction",
    ("<|assistant|>", "<|end|>"): "phi-3",
}


def find_conversation(template: str) -> str | None:
    """Return the name of the format that a Jinja template writes, going by its markers."""
    fitting = (name for marks, name in _MARKERS.items() if all(m in template for m in marks))
    return next(fitting, None)
