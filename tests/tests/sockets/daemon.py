"""A server for tests: daemon.py NAME SET_UP, where SET_UP is Python that opens its sockets.

It does not begin while NAME.held exists. It answers every request with its name and what `describe`
returns, and runs `reload` on SIGHUP.
"""

import ctypes
import os
import select
import signal
import struct
import sys
import threading
import time
from socket import *

name, set_up = sys.argv[1:]
served = []
libc = ctypes.CDLL(None)


def bound(address, kind=SOCK_STREAM, options=(), before=lambda s: None):
    family = AF_UNIX if isinstance(address, str) else AF_INET6 if ":" in address[0] else AF_INET
    s = socket(family, kind)
    if kind == SOCK_STREAM:
        s.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
    for option in options:
        s.setsockopt(*option)
    before(s)
    s.bind(address)
    return s


def serve(s, backlog=16):
    if s.type != SOCK_DGRAM:
        s.listen(backlog)
    served.append(s)
    return s


def listen(*arguments, **keywords):
    return serve(bound(*arguments, **keywords))


def close(s):
    served.remove(s)
    s.close()


def unlink(path):
    if os.path.lexists(path):
        os.unlink(path)


def note(what):
    with open("journal", "a") as journal:
        journal.write(f"{what} {name}\n")


def await_removal(path):
    while os.path.exists(path):
        time.sleep(0.005)


def describe(listener, connection):
    return ""


def reload():
    pass


def stop():
    pass


def answer(s):
    if s.type == SOCK_DGRAM:
        client = s.recvfrom(100)[1]
        s.sendto(f"{name} {describe(s, s)}".encode(), client)
        return
    with s.accept()[0] as connection:
        if connection.recv(1000):
            connection.send(f"{name} {describe(s, connection)}".encode())


def run():
    while True:
        poll = select.poll()
        by_number = {s.fileno(): s for s in [signals, *served]}
        for number in by_number:
            poll.register(number, select.POLLIN)
        s = by_number[poll.poll()[0][0]]
        if s is not signals:
            try:
                answer(s)
            except (BlockingIOError, ConnectionError):
                pass
        elif s.recv(1)[0] == signal.SIGHUP:
            reload()
            note("reloaded")
        else:
            stop()
            note("stop")
            sys.exit()


signals, wake = socketpair()
wake.setblocking(False)
signal.set_wakeup_fd(wake.fileno())
for number in signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, lambda *_: None)
note("start")
await_removal(f"{name}.held")
exec(set_up)
note("up")
if "NOTIFY_SOCKET" in os.environ:
    socket(AF_UNIX, SOCK_DGRAM).sendto(b"READY=1", "\0" + os.environ["NOTIFY_SOCKET"][1:])
run()
