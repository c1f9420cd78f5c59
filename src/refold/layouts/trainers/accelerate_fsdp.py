"""`checkpoint-N` of transformers' Trainer under sharded FSDP, whose weights lie in a subfolder."""

from refold.containers import distcp
from refold.containers.distcp_state import model_state
from refold.containers.weight_set import WeightSource
from refold.layouts.common.trainer import WHOLE_MODELS, Gathered, Trainer
from refold.storage.folder import Source

_SHARDS = "pytorch_model_fsdp_0"  # accelerate numbers the models that it has prepared


class AccelerateFsdp(Trainer):
    name = "hf"
    summary = ""

    def gather(self, source: WeightSource, named: bool) -> Gathered | None:
        step = source.folder
        if source.file or any(map(step.has, WHOLE_MODELS)) or not step.has(f"{_SHARDS}/"):
            return None
        shards = step.sub(_SHARDS)
        if not distcp.is_distributed(shards):
            return None
        weights = model_state(distcp.open_distributed(Source(shards)), None)
        gathered = WeightSource(step, selection=source.selection, gathered=weights)
        return Gathered(self.name, gathered, f"it has {_SHARDS}/")


LAYOUT = AccelerateFsdp()
