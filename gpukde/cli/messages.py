"""Speaking to the user."""

import sys


def say(line: str) -> None:
    """Print a line to standard error. Control characters from a user's file are shown, not sent to the terminal."""
    print("".join(c if c.isprintable() else repr(c)[1:-1] for c in line), file=sys.stderr)
