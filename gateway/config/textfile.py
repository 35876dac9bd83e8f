"""Text files, however an editor or a shell saved them."""

import json
from functools import cache
from pathlib import Path

MAX_BYTES = 1_048_576


def read_text(path: Path) -> str:
    """The text with Unix line ends. Raises ValueError with a sentence that names the file."""
    try:
        data = _read_pipe(path) if path.is_fifo() else _read(path)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES:,} bytes. Shorten it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    # Joining files leaves byte-order marks in the middle, and no environment can hold a NUL.
    text = text.replace("\ufeff", "").replace("\0", "").removesuffix("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


# A pipe, as in `--env-file <(decrypt …)`, gives its text once, and a reload needs it again.
_read_pipe = cache(_read)
