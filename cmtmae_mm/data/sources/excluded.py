"""`--exclude`."""

import os
import re
from collections.abc import Sequence
from fnmatch import translate
from pathlib import Path

from cmtmae_mm.runtime.log import warn


class Excluded:
    """A pattern matches any run of a name's folders and file. It may start with the root."""

    def __init__(self, patterns: Sequence[str], root: Path) -> None:
        self.unused = [patterns] if isinstance(patterns, str) else list(patterns)
        self.root, self.rules = root, {}
        for pattern in self.unused:
            below = os.path.relpath(pattern, root) if "/" in pattern.rstrip("/") else ".."
            plain = pattern.rstrip("/") if below.startswith("..") else below
            self.rules[pattern] = re.compile(translate(plain))

    def __call__(self, name: str) -> bool:
        if not self.rules:
            return False
        parts = name.split("/")
        runs = ["/".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)]
        matching = [pattern for pattern, rule in self.rules.items() if any(map(rule.match, runs))]
        self.unused = [pattern for pattern in self.unused if pattern not in matching]
        return bool(matching)

    def file(self, path: Path) -> bool:
        return self(os.path.relpath(path, self.root))

    def warn_of_unused(self) -> None:
        for pattern in self.unused:
            warn(f"--exclude {pattern} matches no image in {self.root}.")
