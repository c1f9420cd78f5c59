"""What sentence-transformers does after a model, to make one vector of a text."""

from dataclasses import dataclass, field

from refold.model.config import Config
from refold.tensors.tensor import Tensor


@dataclass(frozen=True)
class Modules:
    pooling: tuple[str, ...] = ()  # such as `mean`; the vectors of several are joined
    pools_prompt: bool = True
    dense: tuple[Tensor, ...] = ()  # the matrices of Dense modules that only multiply
    normalizes: bool = False
    others: tuple[str, ...] = ()  # the folders of any other modules, which only a copy keeps
    absent: tuple[str, ...] = ()  # the folders that the source lists and lacks
    settings: dict[str, Config] = field(default_factory=dict)  # its files of settings, by name

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {f"{n}_Dense/linear.weight": matrix for n, matrix in enumerate(self.dense, 2)}
