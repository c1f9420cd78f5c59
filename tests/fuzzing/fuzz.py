"""Coverage-guided fuzzing of one parser. scripts/fuzz runs it for each."""

import importlib
import pkgutil
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["refold"]):
    import refold.containers
    import refold.tokenizers
    from refold.pipeline.registry import all_layouts
    from refold.pipeline.trainers import all_trainers
    from tests.fuzzing.exercise import PARSERS, Sample

    list(all_layouts()), list(all_trainers())
    for name in ("layouts.trainers.hf_shards", "layouts.layout_file.layout", "write.convert"):
        importlib.import_module(f"refold.{name}")
    for package in (refold.containers, refold.tokenizers):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)

root, parser, seconds = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
sample = Sample(root / parser, PARSERS[parser])
assert sample.read(sample.original)
corpus = root / f"corpus-{parser}"
corpus.mkdir(exist_ok=True)
(corpus / "valid").write_bytes(sample.original)
limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048"]
atheris.Setup(
    [sys.argv[0], str(corpus), f"-artifact_prefix={root}/{parser}-", *limits], sample.read
)
atheris.Fuzz()
