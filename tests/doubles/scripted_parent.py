"""Stands in for the parent that forks torch's ranks, and forks scripted ones.

A fresh interpreter for each scripted rank would take most of a test's time. `SCRIPTED_CANNOT_FORK` in the environment
makes this parent fail, and the conductor then starts such interpreters.
"""

import json
import os
import sys
import traceback

import scripted_rank

from factorbench import protocol
from factorbench.worker import system


def become_rank(request, parent):
    os.setsid()
    system.die_with(parent)
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, stream)
    for name in [name for name in os.environ if name.startswith(protocol.READ_AFTER_IMPORT)]:
        del os.environ[name]
    os.environ.update(request["variables"])
    try:
        scripted_rank.serve(protocol.Job(**json.loads(request["job"])))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def answer(request):
    if not request:
        return None
    if "poll" in request:
        pid, status = os.waitpid(request["poll"], os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None
    parent = os.getpid()
    return os.fork() or become_rank(request, parent)


if "SCRIPTED_CANNOT_FORK" in os.environ:
    sys.exit(1)
system.die_with(int(sys.argv[-3]))
for line in sys.stdin:
    print(json.dumps(answer(json.loads(line))), flush=True)
