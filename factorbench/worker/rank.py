"""Runs a rank, which connects, builds the workload, takes the turns that it is given, sends its evidence and exits."""

import contextlib
import faulthandler
import gc
import json
import os
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from factorbench import protocol, workloads
from factorbench.errors import BadInput
from factorbench.protection import watching
from factorbench.protocol import CannotCapture, Channel, Failed, Hello, Job
from factorbench.worker import building, loop, system
from factorbench.worker.background import Background
from factorbench.worker.hook.startup import _factorbench_trackers as trackers
from factorbench.worker.hook.startup._factorbench_imports import after_import
from factorbench.worker.stepper import Stepper


def main(job_json: str) -> NoReturn:
    faulthandler.enable()
    job = Job(**json.loads(job_json))
    channel = Channel(socket.socket(socket.AF_UNIX))
    status = 1
    try:
        channel.connection.connect(os.path.join(job.scratch, protocol.SOCKET_NAME))
        channel.send(Hello(job.rank))
        _serve(job, channel)
        status = 0
    except BaseException as error:
        cause = str(error) if isinstance(error, BadInput | CannotCapture) else f"{type(error).__name__}: {error}"
        failed = Failed(cause, time.time(), cannot_capture=isinstance(error, CannotCapture))
        traceback.print_exc()
        sys.stderr.flush()
        with contextlib.suppress(OSError):
            channel.send(failed)
    finally:
        sys.stdout.flush()
        # A framework's exit handlers take most of a second, and can block for ever on a peer that has failed.
        os._exit(status)


def _serve(job: Job, channel: Channel) -> None:
    system.volunteer_for_oom_kill()
    if job.network_pid is not None:
        system.join_network(job.network_pid)
        os.environ["GLOO_SOCKET_IFNAME"] = protocol.LIMITED_LINK
    if job.view:
        parent = os.getppid()
        watching.enter(job.view)
        # A change of credentials clears the parent-death signal.
        system.die_with(parent)
    os.environ.update(job.variables)
    tempfile.tempdir = None
    if protocol.TRACKERS_VARIABLE in job.variables:
        trackers.set_variables(job.variables[protocol.TRACKERS_VARIABLE])
        after_import(trackers.patches(job.variables[protocol.TRACKERS_VARIABLE]))
    system.pin(job.cores)
    stepper: Stepper = building.import_backend(job.framework).start(job)
    # A full collection walks the framework's million long-lived objects, and would land in one arm's turn.
    gc.freeze()
    background = Background(channel, has_peers=job.real_devices > 1, is_users_code=job.runs_users_code)
    stepper.run(loop.serve(channel, stepper, loop.Clock(stepper, background, job.rank)))
    stepper.close()


def forking_parent(request_json: str) -> None:
    """Import a framework, so that ranks can be forked from this process in milliseconds.

    It must not run any tensor operation, since a thread pool that was started here would hang its children.

    Each line of standard input is answered with one line of output: a new child's id, or a child's exit status. An
    empty request asks only whether the imports are done.
    """
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    framework, platform, names = json.loads(request_json)
    backend = building.import_backend(framework)
    with building.without_garbage_collection():
        backend.import_before_forking()
        for name in names:
            workloads.implementation(name, framework)
    if platform == "cuda" and not _works_in_a_child(backend.open_cuda):
        # Some import has opened the driver, which no child can then use. The conductor starts fresh ranks instead.
        sys.exit(1)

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
            for name in [name for name in os.environ if name.startswith(protocol.READ_AFTER_IMPORT)]:
                del os.environ[name]
            os.environ.update(request["variables"])
            main(request["job"])


def _works_in_a_child(action: Callable[[], None]) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        action()
        status = 0
    finally:
        os._exit(status)
