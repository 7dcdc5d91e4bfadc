"""The calls that a rank makes to the operating system. Those that only Linux has are skipped elsewhere."""

import contextlib
import ctypes
import glob
import os
import resource
import signal
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from factorbench.protection import kernel

_PR_SET_PDEATHSIG = 1
_SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "mksh", "ash", "busybox", "fish", "csh", "tcsh", "make", "xargs")
_TCP_INFO_BYTES_RECEIVED = 128
"""The offset of `tcpi_bytes_received` in Linux's `struct tcp_info`."""


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    """End this process when `parent` ends, even if it is then stopped or inside a collective."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
    else:
        threading.Thread(target=_watch, args=(parent, number), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int, number: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), number)


def volunteer_for_oom_kill() -> None:
    """Ask the kernel to kill this process first when memory runs out, and not the conductor or the user's shell."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def stop_shells_above(variable: str) -> None:
    """Stop each shell of the command that started this process, so that it never runs what follows `;` or `||`.

    The command's processes are those that share this one's value of the environment variable `variable`.
    """
    pid, mark = os.getppid(), f"{variable}={os.environ.get(variable)}".encode()
    with contextlib.suppress(OSError):
        while mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS:
                os.kill(pid, signal.SIGSTOP)
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def join_network(pid: int) -> None:
    """Enter the network namespace of `pid` and the user namespace that owns it. The process must have one thread."""
    parent = os.getppid()
    kernel.join(pid, "user")
    kernel.join(pid, "net")
    # A change of credentials clears the parent-death signal.
    die_with(parent)


def pin(cores: Iterable[int]) -> None:
    """Pin this process to `cores`. Later threads inherit them, and later memory is placed on their NUMA node."""
    if (cores := set(cores)) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)


def pinned_cores() -> list[int] | None:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def current_core() -> int | None:
    return int(ctypes.CDLL(None).sched_getcpu()) if sys.platform == "linux" else None


def move_to(core: int) -> None:
    """Move this thread to a core without pinning it there, unless that is on another NUMA node than its memory."""
    allowed, here = os.sched_getaffinity(0), current_core()
    if core != here and core in allowed and _numa_node(core) == _numa_node(here):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)


def _numa_node(core: int | None) -> list[str]:
    return glob.glob("node*", root_dir=f"/sys/devices/system/cpu/cpu{core}")


def tcp_bytes_received() -> int | None:
    """Return the payload bytes that this process's open TCP connections have received, as the kernel counts them."""
    if sys.platform != "linux":
        return None
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # Among the descriptors are the listing's own, closed by now, and sockets that are not TCP.
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                if len(info) < _TCP_INFO_BYTES_RECEIVED + 8:
                    return None
                total += struct.unpack_from("Q", info, _TCP_INFO_BYTES_RECEIVED)[0]
    return total


def written_bytes(task: str) -> int:
    """Return the bytes that a task under /proc has written so far, or 0 if it has ended or there is no such folder."""
    try:
        with open(f"/proc/{task}/io") as counts:
            return sum(int(line.split()[1]) for line in counts if line.startswith("wchar"))
    except OSError:
        return 0


def peak_memory_bytes() -> int:
    """Return the largest resident size that this process has had."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def torchs_gpu_uuids() -> list[str]:
    """Return the GPUs on which this process's torch holds memory, without importing torch or opening a GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return []
    used = (index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index))
    return [str(getattr(torch.cuda.get_device_properties(index), "uuid", f"cuda:{index}")) for index in used]
