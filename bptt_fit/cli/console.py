"""The command's own messages."""

import re
import sys

from tqdm import tqdm

_LINE_BREAK = r"\s*\n(?!    \S)\s*"


def say(*sentences: str) -> None:
    """Print one line, and any indented listing that ends it, clear of the progress bar."""
    text = ". ".join(sentence.rstrip(".") for sentence in sentences)
    tqdm.write(f"bptt-fit: {re.sub(_LINE_BREAK, ' ', text)}", file=sys.stderr)
