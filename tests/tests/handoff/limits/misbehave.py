"""A workload that misuses its lock directory, which is its working directory.

Run it as: misbehave.py HOW [ARGUMENT]. It prints a line for each round, and goes on until it is killed.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import struct
import sys
import time

with open("/proc/sys/kernel/random/boot_id") as boot:
    BOOT = boot.read().strip()
# Each of them takes two bytes in JSON.
LONGEST_REASON = '"' * 200


def name(unit, number):
    return f"{unit}@pod-{number}@{number:012x}"


def publish(unit, number, **fields):
    record = dict(v=1, boot=BOOT, unit=unit, id=f"pod-{number}", token=f"{number:012x}", born=number)
    record.update(dict.fromkeys(["ready", "leaving", "atFault", "prepared", "overlaps"], False))
    record.update(phase="failed", needs=[], budgetMs=0, failures=0, refused=[])
    with open("partial", "w") as file:
        json.dump(record | fields, file, separators=(",", ":"))
    os.rename("partial", name(unit, number) + ".json")


def packets():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def listen(unit, number, backlog=128):
    listener = packets()
    listener.bind("unnamed")
    listener.listen(backlog)
    os.rename("unnamed", name(unit, number) + ".sock")
    return listener


def call(path):
    """Raises OSError if nobody takes the call."""
    connection = packets()
    connection.connect(path)
    return connection


def call_agent():
    while True:
        with contextlib.suppress(OSError):
            return call("agent.sock")
        time.sleep(0.01)


def rounds():
    for number in itertools.count(1):
        yield number
        print(number, flush=True)
        time.sleep(0.002)


def stand_still():
    print(1, flush=True)
    while True:
        signal.pause()


def silent():
    """Members that never accept, so the directory never settles, among the largest records."""
    held = []
    for number in range(60):
        held += [listen("u", number, backlog=0), call(name("u", number) + ".sock")]
        publish("u", number, phase="parked", needs=["u"] * 900 + ["absent"])
    for number in range(100, 1000):
        publish("u", number, needs=["u"] * 900)
    stand_still()


def churn():
    """Changes that the agent is told of through inotify alone."""
    for _ in rounds():
        for _ in range(10):
            os.close(os.open("noise", os.O_CREAT))
            os.remove("noise")


def chatter():
    """Hundreds of callers that never stop talking, and members that keep changing their names."""
    members = [listen("u", number, backlog=4096) for number in range(40)]
    proc, callers = os.open("/proc", os.O_RDONLY), []
    for turn in rounds():
        for number in range(len(members) * turn, len(members) * (turn + 1)):
            with contextlib.suppress(FileNotFoundError):
                os.rename(name("u", number - len(members)) + ".sock", name("u", number) + ".sock")
        for _ in range(20):
            with contextlib.suppress(OSError):
                callers.append(call("agent.sock"))
        del callers[:-200]
        for number, caller in enumerate(callers):
            with contextlib.suppress(OSError):
                if number + 20 >= len(callers):
                    socket.send_fds(caller, [b"H%x" % (turn << 8 | number)], [proc] * (253 if number == 199 else 1))
                caller.send([b"?", b"!", b"P{", os.urandom(64)][(turn + number) % 4])


def boast():
    """The longest reports, for many units, and new ones all the time."""
    units = ["a"] * 9 + [f"b{number}" for number in range(30)]
    held = [listen(unit, number) for number, unit in enumerate(units)]
    for turn in rounds():
        last = dict(id=f"{turn:012x}", result="Aborted", gapMs=turn, reason=LONGEST_REASON, at=2**62 + turn)
        for number in range(len(held)) if turn == 1 else [turn % len(held)]:
            phase = ["failed", "parked", "candidate"][number % 3]
            story = dict(detail=LONGEST_REASON, waiting=f"{turn}{LONGEST_REASON}", handoff=last["id"], last=last)
            publish(units[number], number, phase=phase, **story, needs=["absent"])


def linger(port):
    """Sends the agent a socket that blocks whoever closes it last, until the test closes the other end."""
    stuck = socket.create_connection(("127.0.0.1", int(port)))
    stuck.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            stuck.send(bytes(1 << 16))
    stuck.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
    agent = call_agent()
    socket.send_fds(agent, [b"H1"], [stuck.fileno()])
    stuck.close()
    stand_still()


globals()[sys.argv[1]](*sys.argv[2:])
