"""A clock that lets a test pass an arm's time-out without waiting for it.

A time-out that is short enough to wait for also fails healthy arms on a busy machine. With this clock, a design keeps
a long time-out, and time jumps ahead only while the conductor waits for an arm that is stuck.
"""

import contextlib
import functools
import inspect
import time
from unittest import mock

import psutil

from factorbench.conductor.launching import arm, command_arm

# The conductor reads the clock up to three times between two looks for messages, so it has seen every answer by then.
_READINGS_BEFORE_A_JUMP = 5
_JUMP_SECONDS = 86_400
# A look at an arm's processes reads all of /proc, so a healthy arm does not get one at every reading.
_SECONDS_BETWEEN_LOOKS = 0.1


def has_stopped_rank(processes):
    """Return whether one of an arm's processes is stopped, and none of the others has work left to do."""
    statuses = {process.status() for process in processes}
    return psutil.STATUS_STOPPED in statuses and not statuses & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}


class ArmClock:
    """Stands in for the module `time` where the conductor waits for arms."""

    def __init__(self, is_stuck):
        self.skipped_seconds = 0
        self._is_stuck = is_stuck
        self._stuck_readings = 0
        self._looked_at = 0
        self._current_arm = None
        self._children_by_arm = {}

    def __getattr__(self, name):
        return getattr(time, name)

    def monotonic(self):
        if self._stuck_readings or time.monotonic() > self._looked_at + _SECONDS_BETWEEN_LOOKS:
            self._stuck_readings = self._stuck_readings + 1 if self._current_arm_is_stuck() else 0
            self._looked_at = time.monotonic()
        if self._stuck_readings > _READINGS_BEFORE_A_JUMP:
            self.skipped_seconds += _JUMP_SECONDS
        return time.monotonic() + self.skipped_seconds

    def _current_arm_is_stuck(self):
        children = self._children_by_arm.get(self._current_arm, [])
        try:
            return self._is_stuck([process for child in children for process in (child, *child.children(True))])
        except psutil.NoSuchProcess:
            return False

    def watching(self, method):
        """Wrap a method of `Arm`, to note which arm the conductor attends to and which processes that arm starts."""

        @functools.wraps(method)
        def watched(this_arm, *arguments, **options):
            if this_arm is not self._current_arm:
                self._current_arm, self._stuck_readings = this_arm, 0
            if method.__name__ != "start":
                return method(this_arm, *arguments, **options)
            older_children = set(psutil.Process().children())
            method(this_arm, *arguments, **options)
            self._children_by_arm[this_arm] = set(psutil.Process().children()) - older_children
            return None

        return watched


@contextlib.contextmanager
def installed(is_stuck=has_stopped_rank):
    """Give this process's conductor an `ArmClock`, and yield it. `is_stuck` is asked about an arm's processes."""
    clock = ArmClock(is_stuck)
    with contextlib.ExitStack() as stack:
        for module, arm_class in ((arm, arm.Arm), (command_arm, command_arm.CommandArm)):
            stack.enter_context(mock.patch.object(module, "time", clock))
            for name, method in list(vars(arm_class).items()):
                if inspect.isfunction(method) and not name.startswith("_"):
                    stack.enter_context(mock.patch.object(arm_class, name, clock.watching(method)))
        yield clock
