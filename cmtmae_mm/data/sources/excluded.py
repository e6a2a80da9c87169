"""`--exclude`."""

import os
import re
from collections.abc import Sequence
from fnmatch import translate
from pathlib import Path

from cmtmae_mm.runtime.log import warn


class Excluded:
    """A pattern matches any run of a name's folders and file, or is a path into the root."""

    def __init__(self, patterns: Sequence[str], root: Path) -> None:
        self.unused = [patterns] if isinstance(patterns, str) else list(patterns)
        self.root, self.rules = root, {}
        for pattern in self.unused:
            plain = os.path.expanduser(pattern).rstrip("/")
            below = os.path.relpath(plain, root) if "/" in plain else plain
            self.rules[pattern] = _rule(plain), _rule(below)

    def __call__(self, name: str) -> bool:
        if not self.rules:
            return False
        parts = name.split("/")
        paths = ["/".join(parts[: end + 1]) for end in range(len(parts))]
        runs = ["/".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)]
        matching = [
            pattern
            for pattern, (anywhere, from_root) in self.rules.items()
            if any(map(anywhere.match, runs)) or any(map(from_root.match, paths))
        ]
        self.unused = [pattern for pattern in self.unused if pattern not in matching]
        return bool(matching)

    def file(self, path: Path) -> bool:
        return self(os.path.relpath(path, self.root))

    def warn_of_unused(self) -> None:
        for pattern in self.unused:
            warn(f"--exclude {pattern} matches no image in {self.root}.")


def _rule(glob: str) -> re.Pattern[str]:
    """`**/` may stand for no folder at all."""
    return re.compile(f"{translate(glob)}|{translate(glob.replace('**/', ''))}")
