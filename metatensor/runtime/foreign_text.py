"""Names and stack traces that a model's file holds, made fit to be shown."""

from __future__ import annotations

import re

# The frames that PyTorch's exporter notes, from the outermost, and those of its TorchScript one, from the innermost.
_FRAME = re.compile(r'^ *File "([^"\n]{1,500})", line (\d{1,9}).*\n? *(.*)', re.MULTILINE)
_TORCHSCRIPT_FRAME = re.compile(r"^(\S[^\n]{0,500}\.py)\((\d{1,9})\): ()", re.MULTILINE)
_IN_TORCH = re.compile(r"-packages[/\\]torch[/\\]")
_LONGEST_TEXT = 200


def printable(text: object) -> str:
    """A name from a file, made safe and short enough for a terminal."""
    text = str(text)[:_LONGEST_TEXT]
    return text if text.isprintable() else repr(text)[1:-1]


def noted_line(stack: object) -> tuple[str | None, int | None, str]:
    """The innermost frame that is not PyTorch's own: its file, its line and that line's text."""
    frames = _FRAME.findall(str(stack))[::-1] or _TORCHSCRIPT_FRAME.findall(str(stack))
    for file, line, text in frames:
        if not _IN_TORCH.search(file):
            return printable(file), int(line), "" if text.startswith("File ") else printable(text)
    return None, None, ""
