"""Lines of a log, streamed, whether or not it is compressed or was saved from a terminal."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from factorbench.errors import BadInput

_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LONGEST_LINE = 1 << 20


def encoding_of(start: bytes) -> str:
    """Windows tools mark UTF-16 with a byte-order mark, and sometimes UTF-8."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            with io.TextIOWrapper(stream, encoding_of(stream.peek(2)), errors="replace") as text:
                while line := text.readline(_LONGEST_LINE):
                    yield without_escapes(line)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path}: the gzip stream is cut or damaged ({error})") from error
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
