"""Runs `python -m MODULE` in processes that are forked from a server, which has imported the conductor already.

A fault test starts up to seven conductors, and their imports would take longer than their runs.
"""

import contextlib
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time

_SLOW_IMPORTS = ("factorbench.cli", "factorbench.experiment", "factorbench.store.reader", "detect_secrets", "bs4")


class Process:
    """The part of `Popen` that the tests use. Standard error goes to a file, and standard output is dropped."""

    def __init__(self, ask, module, arguments, environment, error_file):
        self._ask, self._error_file, self.returncode = ask, error_file, None
        line = [module, *map(str, arguments)]
        self.pid = ask({"line": line, "environment": environment, "error_file": str(error_file)})

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask({"poll": self.pid})
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def errors_at_exit(self, seconds=600):
        """Wait for the process to exit, and return its standard error."""
        deadline = time.monotonic() + seconds
        while self.poll() is None:
            assert time.monotonic() < deadline, "it never exited"
            time.sleep(0.02)
        return self._error_file.read_text()


@contextlib.contextmanager
def server(**options):
    """Start the server with these options of `Popen`, and yield a function that starts a `Process` from it."""
    line = [sys.executable, "-m", __name__]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:

        def ask(request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield lambda *arguments: Process(ask, *arguments)


def _run_module(request):
    nowhere = os.open(os.devnull, os.O_RDWR)
    errors = os.open(request["error_file"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for source, stream in ((nowhere, 0), (nowhere, 1), (errors, 2)):
        os.dup2(source, stream)
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir, sys.argv = None, request["line"]
    runpy.run_module(sys.argv[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if pid else None), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            _run_module(request)
