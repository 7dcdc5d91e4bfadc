"""Copies a command's output into its log, and drops the middle of an output that is longer than the limit."""

import contextlib
import fcntl
import os
import re
import select
import threading

_PIPE_BYTES = 1 << 20
_PAUSE_SECONDS = 0.02
_LINE_END = re.compile(rb"[\n\r]")
_RUN_EVENTS = (b"run_start", b"run_stop")


class LimitedLog:
    """A log that holds the whole output up to `limit_bytes`, and whole lines from both ends of a longer one.

    Between the two ends come MLLOG's `run_start` and `run_stop` events from the part that was dropped, and then a
    line that says so. If even those events were too many to keep, `lost_events_notice` follows.
    """

    def __init__(self, path: str, limit_bytes: int, truncation_mark: str, lost_events_notice: str) -> None:
        self._truncation_mark, self._lost_events_notice = truncation_mark, lost_events_notice
        self._path, self._limit_bytes = path, limit_bytes
        self._source, self.pipe = os.pipe()
        if hasattr(fcntl, "F_SETPIPE_SZ"):
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._source, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._finishing = threading.Event()
        self._tail = bytearray()
        self._events = bytearray()
        self._lost_events = self._failed = False

    def start(self) -> None:
        os.close(self.pipe)
        self._thread.start()

    def finish(self) -> bool:
        """Copy what is left once the command has ended, and return whether the log could be written."""
        self._finishing.set()
        if self._thread.is_alive():
            self._thread.join()
        return not self._failed

    def _copy(self) -> None:
        try:
            self._write_log()
        except OSError:
            self._failed = True
            # The command's next write then fails, as it would have on the file.
            os.close(self._source)

    def _write_log(self) -> None:
        with open(self._path, "a+b") as log:
            is_truncated = False
            while chunk := self._read():
                if not is_truncated and log.tell() + len(chunk) <= self._limit_bytes:
                    log.write(chunk)
                    log.flush()
                    continue
                if not is_truncated:
                    is_truncated = True
                    log.seek(0)
                    written = log.read() + chunk
                    head_bytes = _after_last_line(written, self._limit_bytes // 2)
                    head, chunk = written[:head_bytes], written[head_bytes:]
                    log.truncate(0)
                    log.write(head)
                    log.flush()
                self._tail += chunk
                if len(self._tail) > self._limit_bytes:
                    self._drop_until(len(self._tail) - self._limit_bytes // 4)
            if is_truncated:
                # This drops at least the tail's first line, which may have lost its beginning.
                self._drop_until(len(self._tail) - self._limit_bytes // 4)
                notices = [f"{self._truncation_mark}: the command printed more than {self._limit_bytes >> 20} MiB]"]
                notices += [self._lost_events_notice] if self._lost_events else []
                log.write(self._events + "".join(f"{notice}\n" for notice in notices).encode() + self._tail)

    def _read(self) -> bytes:
        """Return the next output, or nothing at its end. A process outside the command may keep the pipe open."""
        while True:
            finishing = self._finishing.is_set()
            if select.select([self._source], [], [], 0 if finishing else 0.5)[0]:
                chunk = os.read(self._source, _PIPE_BYTES)
                if 0 < len(chunk) < 4096:
                    # Waking for every line would take processor time from the command that is being timed.
                    self._finishing.wait(_PAUSE_SECONDS)
                return chunk
            if finishing:
                return b""

    def _drop_until(self, position: int) -> None:
        """Drop the tail's lines up to the one that holds `position`, and keep the run's events among them."""
        line_end = _LINE_END.search(self._tail, max(position, 0))
        end = line_end.end() if line_end else len(self._tail)
        dropped = self._tail[:end]
        del self._tail[:end]
        for line in dropped.splitlines() if b":::ML" in dropped else ():
            if b":::ML" in line and any(event in line for event in _RUN_EVENTS):
                if len(self._events) + len(line) < self._limit_bytes // 8:
                    self._events += line + b"\n"
                else:
                    self._lost_events = True


def _after_last_line(text: bytes, limit: int) -> int:
    """Return the end of the last whole line within `limit` bytes. A progress bar's carriage return ends a line too."""
    return max(text.rfind(b"\n", 0, limit), text.rfind(b"\r", 0, limit)) + 1
