"""Runs a user's command, times it, and ends all of its descendants when it or the conductor ends.

Launchers such as torchrun put their workers in sessions of their own, where a signal to a group misses them.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType

import psutil

from factorbench.protocol import EXIT_FILE
from factorbench.worker import system

_PR_SET_CHILD_SUBREAPER = 36


def _end_descendants() -> None:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.005)


def _stop(number: int, frame: FrameType | None) -> None:
    _end_descendants()
    os._exit(1)


def main(request_json: str) -> None:
    arguments, folder, scratch, cores = json.loads(request_json)
    signal.signal(signal.SIGTERM, _stop)
    system.die_with(os.getppid(), signal.SIGTERM)
    if sys.platform == "linux":
        # An orphan comes to this process and not to init, and so can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    system.pin(cores)
    begun = time.perf_counter()
    try:
        status = subprocess.run(arguments, cwd=folder, check=False, preexec_fn=system.volunteer_for_oom_kill).returncode
    except OSError as error:
        print(f"cannot run {arguments[0]!r}: {error.strerror}", flush=True)
        status = 127
    seconds = time.perf_counter() - begun
    _end_descendants()
    ending = {"status": status, "seconds": seconds, "cores": system.pinned_cores(), "host": socket.gethostname()}
    Path(scratch, EXIT_FILE).write_text(json.dumps(ending))
    os._exit(0)
