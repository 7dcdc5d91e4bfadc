"""Streams the events of a trace in Chrome's format, one at a time, since a trace can outgrow memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from factorbench.errors import BadInput
from factorbench.readers import json_text, prefixes
from factorbench.readers.limits import LARGEST_JSON_BYTES

_START_OF_JSON = re.compile(r'(?:[\]}]\s*,\s*)?(?:\{\s*)?"\w+"\s*:')
_START_OF_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(r"[\s,]*")
_NEXT_EVENT = re.compile(r'\}\s*,\s*(?=\{(?:[^{}]|\{[^{}]*\}){0,2000}?"(?:ph|cat)"\s*:)')
_END_OF_EVENTS = re.compile(r'\}[\s,]*(?=\]\s*(?:\}\s*(?:\n|$)|,\s*"))')
_CHUNK_CHARACTERS = 1 << 16


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Cut and join text into pieces of a handy size. Reporting a parser's error takes time in proportion to it."""
    pending = ""
    for piece in pieces:
        pending += piece
        if len(pending) >= _CHUNK_CHARACTERS:
            yield from (pending[at : at + _CHUNK_CHARACTERS] for at in range(0, len(pending), _CHUNK_CHARACTERS))
            pending = ""
    yield pending


class Trace:
    """A trace that may be surrounded by a job's log. Its events can be read once."""

    def __init__(self, path: Path) -> None:
        self._chunks = _chunks(prefixes.output_of_first_source(path, '"traceEvents"', _START_OF_JSON))
        self.header = ""
        """The text before the list of events and, once they have been read, some of the text after it."""
        self._text, self._position = "", 0
        self.malformed_events = self.malformed_kernels = 0
        for chunk in self._chunks:
            earlier = self.header[-LARGEST_JSON_BYTES:]
            self.header = earlier + chunk
            if start := _START_OF_EVENTS.search(self.header, max(0, len(earlier) - _CHUNK_CHARACTERS)):
                self.header, self._text = self.header[: start.start()], self.header[start.end() :]
                break

    def _read_more(self) -> bool:
        """At least double the text that is still to be parsed. Return False at the end of the file."""
        pieces = [self._text[self._position :]]
        length = unparsed = len(pieces[0])
        if unparsed > LARGEST_JSON_BYTES:
            raise BadInput(f"an event is larger than {LARGEST_JSON_BYTES >> 20} MiB, which is the limit")
        for chunk in self._chunks:
            pieces.append(chunk)
            if (length := length + len(chunk)) > min(2 * unparsed, LARGEST_JSON_BYTES):
                break
        self._text, self._position = "".join(pieces), 0
        return length > unparsed

    def _skip_to(self, end: re.Match[str]) -> None:
        self.malformed_events += 1
        self.malformed_kernels += bool(re.search(r'"cat"\s*:\s*"[kK]ernel"', self._text[self._position : end.end()]))
        self._position = end.end()

    def events(self) -> Iterator[dict[str, Any]]:
        """Yield each event. One that is not valid JSON is counted and skipped."""
        while True:
            between = _BETWEEN_EVENTS.match(self._text, self._position)
            self._position = between.end() if between else self._position
            if self._text.startswith("]", self._position):
                self.header += self._text[self._position :] + next(self._chunks, "")
                return
            try:
                event, self._position = json_text.value_at(self._text, self._position)
            except json_text.TooDeep as error:
                raise BadInput(str(error)) from None
            except ValueError:
                # Either the text ends inside this event, or the event is malformed and another follows it.
                if end := _NEXT_EVENT.search(self._text, self._position):
                    self._skip_to(end)
                elif self._read_more():
                    continue
                elif end := _END_OF_EVENTS.search(self._text, self._position):
                    # The malformed event is the last of the list.
                    self._skip_to(end)
                else:
                    raise BadInput("the trace is truncated before its list of events ends; export it again") from None
            else:
                if isinstance(event, dict):
                    yield event
