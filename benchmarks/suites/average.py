"""Averaging three checkpoints, against reading them all and writing one."""

from benchmarks import inputs, measure

_READ_AND_COPY = 'cat "$1"/* "$2"/* >/dev/null && cp -R "$3" "$4"'


def run():
    first, out = inputs.llama_1b(), measure.output("mean")
    # The values do not matter to the time, but each must be a file of its own in the cache.
    steps = [
        inputs.cached(f"llama-1b-{name}", lambda path, f=flags: _convert(first, path, *f))
        for name, flags in (
            ("shards", ("--max-shard-size", "1GB")),
            ("bin", ("--container", "torch")),
        )
    ]
    flags = [part for step in steps for part in ("--average", step)]
    ours = measure.refold("convert", first, out, *flags, runs=3)
    floor = measure.measure(
        "sh", "-c", _READ_AND_COPY, "sh", *steps, first, out, writes=out, runs=3
    )
    measure.remove(out)
    against = "`cat` of two and `cp` of one"
    yield measure.row("Llama 1B, the mean of three", ours, against, floor, at_most=1.5)


def _convert(source, destination, *flags):
    measure.refold("convert", source, destination, *flags, runs=1)
