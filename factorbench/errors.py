"""The two kinds of error that reach a user, and the wording that they share."""

import difflib
from collections.abc import Iterable


class BadInput(ValueError):
    """A design, table, folder or option that cannot be used. Exit status 2."""


class RunFailed(RuntimeError):
    """Good input that this host could not carry out. Exit status 1."""


def unknown(kind: str, word: str, choices: Iterable[str]) -> str:
    """Say that `word` is no `kind`, and name the nearest that is, or else all of them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.6)
    if nearest:
        return f"unknown {kind} {word!r}; did you mean {by_folded[nearest[0]]!r}?"
    return f"unknown {kind} {word!r}; choose from {', '.join(by_folded.values())}"
