"""`--only` and `--group`: which tensors are compared, and how they are counted."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from refold.basics.errors import RefoldError, listed

EXPERTS, OTHER = "experts", "other"
# How the layouts spell a routed expert's weights.
_EXPERT_NAME = re.compile(
    r"(?<!shared_)experts\b|_exps\b|\.mlp[12]_|moe_weights\.intermediate|\.moe\.e\d"
)


def _matches(name: str, glob: str) -> bool:
    """Return whether a glob matches a name, with or without a role such as the `(k)` at its end."""
    return fnmatchcase(name, glob) or fnmatchcase(name.partition(" (")[0], glob)


@dataclass(frozen=True)
class Selection:
    only: tuple[str, ...] = ()  # globs, or names of groups
    groups: tuple[tuple[str, str], ...] = ()  # (group, glob); the first that matches wins

    def group(self, name: str) -> str:
        default = EXPERTS if _EXPERT_NAME.search(name) else OTHER
        return next((group for group, glob in self.groups if _matches(name, glob)), default)

    def wants(self, name: str) -> bool:
        return not self.only or any(self._selects(glob, name) for glob in self.only)

    def require_matches(self, names: Collection[str]) -> None:
        """Refuse a glob that matches nothing, since a gate that looks at nothing must not pass."""
        if not names:
            raise RefoldError("Neither checkpoint holds a tensor, so there is nothing to compare.")
        for glob in self.only:
            if not any(self._selects(glob, name) for name in names):
                raise RefoldError(
                    f"--only {glob}: matches no tensor. A glob must match a whole name, and the "
                    f"names are like {listed(names, 3)}."
                )

    def idle_groups(self, names: Collection[str]) -> list[str]:
        return [
            f"--group {group}={glob} matches no tensor."
            for group, glob in self.groups
            if not any(_matches(name, glob) for name in names)
        ]

    def _selects(self, glob: str, name: str) -> bool:
        return _matches(name, glob) or self.group(name) == glob
