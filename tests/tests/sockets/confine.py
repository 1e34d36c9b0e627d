"""confine.py CALL COMMAND...: runs COMMAND where one thing fails.

pidfd_getfd fails as under containerd's default seccomp profile, and addfd as on Linux 5.8.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

LOAD, JUMP_IF, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
NUMBER, SECOND_ARGUMENT = 0, 24
IOCTL = {"x86_64": 16}.get(platform.machine(), 29)
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2

conditions, error = {
    "pidfd_getfd": ([(NUMBER, 438)], errno.EPERM),
    "addfd": ([(NUMBER, IOCTL), (SECOND_ARGUMENT, 0x40182103)], errno.EINVAL),
}[sys.argv[1]]
rules = []
for offset, value in conditions:
    rules += [(LOAD, 0, 0, offset), (JUMP_IF, 1, 0, value), (RETURN, 0, 0, ALLOW)]
rules.append((RETURN, 0, 0, FAIL | error))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
program = struct.pack("HP", len(rules), ctypes.addressof(code))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) == 0
assert prctl(SET_SECCOMP, word(FILTER), program) == 0
os.execvp(sys.argv[2], sys.argv[2:])
