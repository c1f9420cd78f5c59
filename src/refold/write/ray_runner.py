"""A plan's tiles as Ray tasks. Every node must see the source and DST at the same paths."""

import logging
import os
import secrets
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from refold.basics.errors import RefoldError, TransientError
from refold.basics.threads import keep_heap
from refold.storage.system import sync
from refold.write.build import build_digest
from refold.write.executor import Runner
from refold.write.plan import Outcome, Plan, Tile, bundles
from refold.write.tiles import write_bundle

_MOST_IN_A_TASK = 128 * 2**20
_RETRIES = 10
_plans: dict[str, Plan] = {}  # a worker unpickles the plan once, not for each task


@contextmanager
def on_ray(address: str) -> Iterator[Runner]:
    """Yield a runner. `local` starts a cluster, and a program that is connected keeps its own."""
    with ExitStack() as stack:
        home = os.path.expanduser("~") if address == "local" else None
        if address == "local":
            # Ray reads these when it is imported: listen on loopback, and report nothing.
            quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
            stack.enter_context(_environment(quiet))
        try:
            import ray
        except ImportError:
            raise RefoldError("--ray needs Ray. Install refold[ray].") from None
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(ray, address, stack)
        yield lambda plan, folder, tiles: _run(ray, plan, folder, tiles, home)


def _connect(ray: Any, address: str, stack: ExitStack) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    environment = {}
    if address == "local":
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        options["object_store_memory"] = 2**29  # tasks pass no tensors
        # Ray asks the clouds' metadata servers where it runs, unless its home has this file.
        environment["HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        Path(environment["HOME"], "ray_bootstrap_config.yaml").write_text("{}")
    try:
        with _environment(environment):
            ray.init(address, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise TransientError(
            f"--ray {address}: no cluster answers ({type(error).__name__})."
        ) from error


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _run(
    ray: Any, plan: Plan, folder: Path, tiles: Iterator[Tile], home: str | None
) -> Generator[Outcome, None, None]:
    travelling = replace(plan, files=[replace(file, patch=None) for file in plan.files])
    shared = (secrets.token_hex(8), build_digest(), ray.put(ray.cloudpickle.dumps(travelling)))
    task = ray.remote(max_retries=_RETRIES)(_run_batch)
    started: deque[Any] = deque()

    def collect() -> list[Outcome]:
        outcomes, reads = ray.get(started.popleft())
        plan.reads.extend(reads)
        return list(outcomes)

    try:
        for batch in _batches(tiles, min(_MOST_IN_A_TASK, plan.size // 64)):
            started.append(task.remote(shared, folder, batch, home))
            while len(started) > 4 * max(1, ray.cluster_resources().get("CPU", 1)):
                yield from collect()
        while started:
            yield from collect()
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise TransientError(f"Ray could not finish a task ({type(error).__name__}).") from error
    finally:
        for reference in started:
            ray.cancel(reference, force=True)


def _batches(tiles: Iterator[Tile], size: int) -> Iterator[list[Tile]]:
    batch: list[Tile] = []
    filled = 0
    for bundle in bundles(tiles):
        batch += bundle
        if (filled := filled + sum(tile.size for tile in bundle)) >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def _run_batch(
    shared: tuple[str, str, Any], folder: Path, tiles: list[Tile], home: str | None
) -> tuple[list[Outcome], bytes]:
    """Write tiles, and return their outcomes and logged reads. Running twice does no harm."""
    import ray

    if home:
        os.environ["HOME"] = home  # where the user's credentials are
    if not folder.is_dir():
        raise RefoldError(f"A Ray worker cannot see {folder}. DST must be on shared storage.")
    key, build, reference = shared
    if build != build_digest():
        raise RefoldError(
            "A Ray worker has another build of refold, or other versions of NumPy, LLVM, gguf or "
            "ml_dtypes. Install the same on every node."
        )
    if key not in _plans:
        keep_heap()
        _plans.clear()
        _plans[key] = ray.cloudpickle.loads(ray.get(reference))
    plan = _plans[key]
    outcomes = [each for bundle in bundles(tiles) for each in write_bundle(plan, folder, bundle)]
    for number in {tile.file for tile in tiles}:  # the driver cannot sync another machine's cache
        sync(folder / plan.files[number].name)
    return outcomes, plan.reads.drain()
