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
from typing import NoReturn

from factorbench.errors import BadInput
from factorbench.protection import entering
from factorbench.protocol import (
    LIMITED_LINK,
    SOCKET_NAME,
    TRACKERS_VARIABLE,
    CannotCapture,
    Channel,
    Failed,
    Hello,
    Job,
)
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
        channel.connection.connect(os.path.join(job.scratch, SOCKET_NAME))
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
        os.environ["GLOO_SOCKET_IFNAME"] = LIMITED_LINK
    if job.view:
        parent = os.getppid()
        entering.enter(job.view)
        # A change of credentials clears the parent-death signal.
        system.die_with(parent)
    os.environ.update(job.variables)
    tempfile.tempdir = None
    if TRACKERS_VARIABLE in job.variables:
        trackers.set_variables(job.variables[TRACKERS_VARIABLE])
        after_import(trackers.patches(job.variables[TRACKERS_VARIABLE]))
    system.pin(job.cores)
    stepper: Stepper = building.import_backend(job.framework).start(job)
    # A full collection walks the framework's million long-lived objects, and would land in one arm's turn.
    gc.freeze()
    background = Background(channel, has_peers=job.real_devices > 1, is_users_code=job.runs_users_code)
    stepper.run(loop.serve(channel, stepper, loop.Clock(stepper, background, job.rank)))
    stepper.close()
