"""The parts of a vision tower that a language model lacks."""

from refold.model.part import Part, roles
from refold.model.traits import Trait

PATCHES = Part(
    roles(Trait.FLOAT32, patch="hidden | color row col"),
    {"hidden": "hidden_size", "color": "num_channels", "row": "patch_size", "col": "patch_size"},
)
PATCH_POSITIONS = Part(
    roles(Trait.LOOKUP | Trait.FLOAT32, positions="position | hidden"),
    {"position": lambda f: (f["image_size"] // f["patch_size"]) ** 2, "hidden": "hidden_size"},
)
