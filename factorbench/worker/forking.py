"""A parent that has only imported, from which torch ranks on the CPU are forked in milliseconds.

It must run no tensor operation: a thread pool started here would hang its children.
"""

import gc
import json
import os
import sys
from importlib import import_module

from factorbench import workloads
from factorbench.worker import rank, system


def main(workloads_json: str) -> None:
    """Answer one line of standard input with one of standard output: a new child's id, or a child's exit status.

    An empty request asks only whether the imports are done.
    """
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import_module("factorbench.worker.torch_backend")
    import_module("torch._dynamo")  # torch.optim imports it on first use.
    for name in json.loads(workloads_json):
        workloads.implementation(name, "torch")
    gc.freeze()

    parent = os.getpid()
    for request in map(json.loads, sys.stdin):
        if not request:
            print("null", file=answers)
        elif "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if pid else None), file=answers)
        elif pid := os.fork():
            print(pid, file=answers)
        else:
            os.setsid()
            system.die_with(parent)
            answers.close()
            log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log, 1)
            os.dup2(log, 2)
            rank.main(request["job"])
