"""Asking a person at a terminal."""

import sys
from contextlib import suppress

from aelfast.terminal import say


def ask(prompt: str) -> str:
    """A line that is whole text, or EOFError. The prompt stays out of redirected output."""
    editing = sys.stdin.isatty() and sys.stdout.isatty()
    if editing:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` a history, and erasing of wide characters)
    while True:
        if not editing:
            print(prompt, end="", file=sys.stderr, flush=True)
        try:
            line = input(prompt if editing else "")
            line.encode()
            return line
        except UnicodeError:
            say(f"That line is not {sys.stdin.encoding} text; type it again.")
