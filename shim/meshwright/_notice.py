"""What the script's process tells the user."""

import functools
import sys


@functools.cache
def notice(text: str) -> None:
    """Says it once."""
    print(f"meshwright: {text}", file=sys.stderr)
