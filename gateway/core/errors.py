"""The error that is the user's to fix."""

from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


def suggestion(word: str, known: list[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), spellings, n=1, cutoff=0.7)
    return f"did you mean {spellings[close[0]]}?" if close else f"use one of: {', '.join(known)}"
