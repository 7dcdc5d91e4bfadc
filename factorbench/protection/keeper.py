"""The process that keeps one view of overlays alive, and watches the programs in it.

It prints one line of JSON when the view is ready. At the next line of its input it prints what was changed, and it
exits once that input closes.
"""

import contextlib
import json
import os
import socket
import sys

from factorbench.protection import kernel, overlay, watching
from factorbench.protection.overlay_guard import OverlayGuard
from factorbench.protection.rules import Rules


def main() -> None:
    fields, entrance, network_pid, is_watched = json.loads(sys.stdin.readline())
    rules = Rules(*fields)
    os.umask(0)
    for path in (*rules.folders, rules.home, *rules.prepared("ready_tree")):
        # This mounts a file system that is mounted on demand, in time for it to get an overlay.
        os.path.exists(f"{path}/.")
    try:
        if network_pid is not None:
            kernel.join(network_pid, "user")
        guard = OverlayGuard(rules, overlay.enter_namespaces(), is_watched)
    except OSError as error:
        print(json.dumps({"error": f"{error.strerror}: {error.filename}" if error.filename else error.strerror}))
        return
    print(json.dumps({"root": os.stat("/")[1:3]}), flush=True)
    watching.serve(socket.socket(fileno=entrance), sys.stdin.fileno(), guard.answer)
    changed: list[str] = []
    with contextlib.suppress(OSError):
        changed.extend(guard.changed())
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(changed), flush=True)
    sys.stdin.read()
    os._exit(0)
