"""Runs a program as a stricter host would: `restricted.py WHAT,WHAT PROGRAM ARGUMENT...`.

`privileges` leaves even root with what an ordinary user has: a user namespace in which only its own id is mapped.
`namespaces`, `landlock` and `seccomp` make those system calls fail, as a container's filter does.
"""

import ctypes
import os
import struct
import sys

ON_ARM = os.uname().machine == "aarch64"
CALLS = {"namespaces": 97 if ON_ARM else 272, "landlock": 444, "seccomp": 277 if ON_ARM else 317}
SET_GID, SET_UID, SYS_ADMIN = 6, 7, 21
libc, forbidden = ctypes.CDLL(None), sys.argv[1].split(",")

for capability in (SET_GID, SET_UID, SYS_ADMIN) if "privileges" in forbidden else ():
    libc.prctl(24, capability, 0, 0, 0)
if numbers := [number for name, number in CALLS.items() if name in forbidden]:
    steps = [(0x20, 0, 0, 0)]
    for number in numbers:
        steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50001)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [*steps, (6, 0, 0, 0x7FFF0000)]))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(steps) + 1, ctypes.addressof(code)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
