"""Puts a process into a view, for good."""

import errno
import os
import socket
from collections.abc import Mapping
from typing import Any

from factorbench.protection import kernel, watching


def enter(ticket: Mapping[str, Any]) -> None:
    """Enter the view that gave this ticket. The process must have a single thread."""
    if is_mirror := "keeper" not in ticket:
        kernel.allow_writes_only_to(ticket["writable"])
    else:
        kernel.join(ticket["keeper"], "user")
        kernel.join(ticket["keeper"], "mnt")
        if list(os.stat("/")[1:3]) != ticket["root"]:
            raise OSError(errno.EINVAL, "the view did not become the root folder")
    os.chdir(ticket["folder"])
    if ticket["entrance"]:
        with socket.socket(socket.AF_UNIX) as watcher:
            watcher.connect(ticket["entrance"])
            watching.be_watched(watcher, with_listings=is_mirror)
