"""What a layout file says, and what the layouts made of one do alike with their extra tensors."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from refold.basics.errors import listed
from refold.model.config import Config
from refold.model.extra_names import ExtraNames
from refold.model.family import Family
from refold.model.job import Job
from refold.model.model import Model
from refold.model.rows import Table
from refold.tensors.tensor import Tensors


@dataclass(frozen=True)
class InHouse:
    name: str  # of the layout
    path: str
    family: Family
    model_type: str
    like: str | None  # the built-in layout that it starts from
    rows: Table  # its own
    extras: ExtraNames
    config: Config  # the section of that name

    def in_transformers(self) -> "InHouse":
        """Return the same model with transformers' names for all its tensors."""
        names = ExtraNames({name: name for name in self.extras.carried_as.values()})
        return replace(self, name=f"{self.name} in hf", like="hf", rows={}, extras=names)

    def placed(self, model: Model) -> Collection[str]:
        """Return those of a model's tensors without a role for which the file has a name."""
        return [name for name in model.extras if self.extras.stored(name)]

    def carried(self, stored: Tensors) -> Tensors:
        """Return stored tensors that no row takes, the file's own under transformers' names."""
        return {self.extras.carried(name) or name: tensor for name, tensor in stored.items()}

    def with_every_extra(self, model: Model, job: Job) -> Model:
        """Return the model with the extra tensors that it lacks, from the base, or refuse it."""
        lacking = self.extras.lacking(model.extras)
        if lacking and job.base and job.base.has_weights:
            wanted = ExtraNames({name: name for name in lacking})
            frozen = {n: t for n, t in job.base.load().extras.items() if wanted.stored(n)}
            for name in frozen:
                job.notes.add("warning", "Copied from the base, as the run did not save them", name)
            model = replace(model, extras=model.extras | frozen)
        if lacking := self.extras.lacking(model.extras):
            job.notes.refuse(
                "missing_tensors",
                f"The source lacks {listed(lacking)}, which {self.path} lists. If a run froze "
                "that, give the model that it began from with --base.",
            )
        return model
