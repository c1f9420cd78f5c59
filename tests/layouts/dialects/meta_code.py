"""Meta's own model code, run on a `meta` folder."""

from tests.support import oracles
from tests.support.models import TOKENS, config_of, torch


def logits(folder):
    code = oracles.module("llama_models.llama3.model")
    parallel = oracles.module("fairscale.nn.model_parallel.initialize")
    store = oracles.module("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", store=store, rank=0, world_size=1)
    try:
        parallel.initialize_model_parallel(1)
        params = config_of(folder, "params.json")
        model = code.Transformer(code.ModelArgs(max_seq_len=32, max_batch_size=1, **params))
        model.load_state_dict(torch.load(folder / "consolidated.00.pth", weights_only=True))
        return model(torch.tensor(TOKENS), 0)
    finally:
        parallel.destroy_model_parallel()
        torch.distributed.destroy_process_group()
