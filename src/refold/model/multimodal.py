"""What a multimodal model is: a language model inside a wrapper, beside other towers.

A family's module lists its wrappers in `WRAPPERS`. Each tower is a small family of its own, with
a spelling in the wrapper (`hf`), in llama.cpp's mmproj file (`gguf`) and in mlx-vlm (`mlx`). In the
mmproj file, keys come after `clip.`, and one that has a tensor's name is given that tensor's shape.
In the others they are dotted keys of the whole config.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from refold.containers.documents import Document
from refold.model.config import Config, Facts
from refold.model.family import Family, OwnCode
from refold.model.keys import Keys
from refold.model.spelling import Prefixes, Spelling

# A tower's keys find the language model's facts and the processor's settings in these sections.
TEXT, PROCESSOR = "text_config", "preprocessor"
WHOLE_PROCESSOR = "processor"  # settings of the processor that joins text to images
WIDTH = "text_hidden_size"  # of what a tower hands to the language model

# Where releases put the language model.
OUTSIDE: Prefixes = (("", "language_model."),)
INSIDE: Prefixes = (("model.", "model.language_model."),)
INSIDE_AS_TEXT: Prefixes = (("model.", "model.text_model."),)


@dataclass(frozen=True, eq=False, kw_only=True)
class Multimodal:
    name: str  # transformers' `model_type`
    architecture: str
    releases: tuple[str, ...] = ()
    own_code: OwnCode | None = None  # its kin is another multimodal model, with the same roles
    text: str  # the family of its language model
    text_key: str | None = TEXT  # of that model's config; None if its keys lie at the top
    prefixes: Prefixes
    towers: tuple[Family, ...] = ()
    # The widths of its released vision towers, if all prepare images as the tower's defaults say.
    released_widths: tuple[int, ...] = ()
    # Parts that llama.cpp does not run, by their key in the config: the starts of their names.
    not_run: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tokens: Mapping[str, str] = field(default_factory=dict)  # keys that hold these tokens' ids
    any_text: bool = False  # whether its config may name another family
    keys: Keys = field(default_factory=dict)  # for a config that is made from an mmproj file
    also_saved: Prefixes = ()  # what transformers may make of its language model's names
    loaded_as: Prefixes = ()  # what transformers calls parts of stored names, as adapters do
    text_defaults: Facts = field(default_factory=dict)  # in place of its language model's own
    text_facts: Mapping[str, Callable[[Document], object]] = field(default_factory=dict)
    # mlx-vlm has its own code for each wrapper's language model: a spelling by that one's family.
    mlx: Mapping[str, Spelling] = field(default_factory=dict)

    def towers_in(self, config: Document) -> list[Family]:
        """Return those of its towers that a config declares."""
        sections = ((tower, config.get(tower.section)) for tower in self.towers)
        return [t for t, own in sections if isinstance(own, dict) and _claims(t, own)]


def _claims(tower: Family, section: Document) -> bool:
    claims = tower.spelling("hf").claims
    return claims is None or claims(section)


def with_sections(facts: Config, *usual: int) -> Config:
    """Fill in how many rotary pairs follow time, height and width."""
    return {"rope_scaling": {"mrope_section": list(usual), **(facts["rope_scaling"] or {})}}
