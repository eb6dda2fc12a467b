"""The error for input that the user must correct."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage or configuration. Its text is shown as one line, and the command exits 2."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append that names the nearest known word, or nothing when none is near."""
    near = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {near[0]}?" if near else ""
