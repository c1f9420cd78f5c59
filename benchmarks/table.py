"""The table of the benchmarks page: one row for each job, with what it was compared with."""

from dataclasses import dataclass, replace

HEADER = "| Job | refold | Memory | Against |\n|---|--:|--:|---|"
MOST_MEMORY = 256e6  # the target of every job


@dataclass(frozen=True)
class Row:
    job: str
    figure: str
    memory: str = ""
    against: str = ""
    misses: tuple[str, ...] = ()  # the targets that it missed, which stay out of the table

    def __str__(self):
        return f"| {self.job} | {self.figure} | {self.memory} | {self.against} |"


def figure(job, ours, against="", *, missed=None):
    """A row of something other than a process's cost. `missed` names a target that was."""
    return Row(job, ours, "", against, (missed,) if missed else ())


def row(
    job,
    ours,
    against="",
    theirs=None,
    *,
    at_most=None,
    faster=None,
    seconds=None,
    memory=MOST_MEMORY,
):
    """The targets: `at_most` for our time over theirs, `faster` for the inverse, and two limits."""
    targets = {f"{memory / 1e6:.0f} MB": ours.memory <= memory}
    if seconds:
        targets[f"{seconds} s"] = ours.seconds <= seconds
    comparison = ""
    if theirs:
        ratio = ours.seconds / theirs.seconds
        if at_most:
            targets[f"{at_most} of the time of {against}"] = ratio <= at_most
        if faster:
            targets[f"{faster} times as fast as {against}"] = 1 / ratio >= faster
        words = (
            f"{1 / ratio:.1f} times as fast as" if ratio < 0.5 else f"{ratio:.2f} of the time of"
        )
        memory = f", {_memory(theirs)}" if theirs.memory > 50e6 else ""
        comparison = f"{words} {against} ({_seconds(theirs.seconds)}{memory})"
    misses = tuple(target for target, met in targets.items() if not met)
    return Row(job, _time(ours), _memory(ours), comparison, misses)


def one_for_each_job(rows):
    """Join the comparisons of the rows that share a job."""
    joined = {}
    for each in rows:
        first = joined.setdefault(each.job, each)
        if first is not each:
            against = "; ".join(filter(None, (first.against, each.against)))
            joined[each.job] = replace(first, against=against)
    return list(joined.values())


def _time(cost):
    """The CPU's share shows a disk that hides it, or a core that stays idle."""
    cpu = f"{_seconds(cost.cpu_seconds)} of CPU"
    return cpu if cost.seconds == cost.cpu_seconds else f"{_seconds(cost.seconds)} ({cpu})"


def _seconds(seconds):
    return f"{seconds:.{2 if seconds < 1 else 1}f} s"


def _memory(cost):
    return f"{cost.memory / 1e6:.0f} MB"
