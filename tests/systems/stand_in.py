"""Stand-ins for `yod`, `lwkctl` and `mcexec`, written from their manuals and source.

Each is this script under that name. It records its arguments, refuses what the real one would,
and acts on the sysfs tree of the node that UEM_NODE names. No other kernel is involved.
"""

import fcntl
import json
import os
import re
import sys

HERE = os.path.dirname(os.path.dirname(os.path.abspath(sys.argv[0])))
ROOT = f"{HERE}/{os.environ['UEM_NODE']}"
MOS = f"{ROOT}/sys/kernel/mOS"
UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def read(path):
    with open(path) as file:
        return file.read()


def write(path, text):
    with open(path, "w") as file:
        file.write(text)


def cpus_in(text):
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def take(name):
    """Like the kernel's reservation, the lock lasts through exec and ends with the process."""
    lock = os.open(f"{ROOT}/locks/{name}", os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    os.set_inheritable(lock, True)
    return lock


def is_held(name):
    if lock := take(name):
        os.close(lock)
    return not lock


def options_in(words):
    options = {}
    while words[0].startswith("-"):
        options[words[0]], words = words[1], words[2:]
    return options, words


def yod(words):
    options, command = options_in(words)
    if options.keys() != {"-c", "-M"}:
        sys.exit("yod: -c and -M go together; this stand-in knows no other options")
    cpus, size = cpus_in(options["-c"]), re.fullmatch(r"(\d+)([KMG])", options["-M"])
    if not cpus or not cpus <= cpus_in(read(f"{MOS}/lwkcpus")):
        sys.exit("yod: EINVAL: not an LWK CPU")
    if not size or not int(size[1]):
        sys.exit("yod: EINVAL: bad argument for -M")
    wanted = int(size[1]) * UNITS[size[2].lower()]
    with open(f"{ROOT}/calls") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        held = (name for name in os.listdir(f"{ROOT}/locks") if "-" in name and is_held(name))
        reserved = sum(int(name.partition("-")[2]) for name in held)
        if wanted + reserved > sum(map(int, read(f"{MOS}/lwkmem").split())):
            sys.exit("yod: EBUSY: not enough memory")
        if not all(map(take, (*cpus, f"{os.getpid()}-{wanted}"))):
            sys.exit("yod: EBUSY: a CPU is reserved")
    os.environ["LWK_CPUS"] = options["-c"]
    os.execvp(command[0], command)


def lwkctl(words):
    if os.path.exists(f"{ROOT}/gate"):
        read(f"{ROOT}/gate")  # a FIFO, at which a test holds it
    if os.path.exists(f"{ROOT}/broken"):
        sys.exit(read(f"{ROOT}/broken") or 0)
    flag, text = words
    wanted = dict(word.split("=") for word in text.split())
    if flag != "-c" or wanted.keys() != {"lwkcpus", "lwkmem"} or not all(wanted.values()):
        sys.exit("lwkctl: bad specification")
    if any(map(is_held, os.listdir(f"{ROOT}/locks"))):
        sys.exit("lwkctl: a job is running")
    write(f"{MOS}/lwkcpus", wanted["lwkcpus"].rpartition(".")[2] + "\n")


def mcexec(words):
    options, command = options_in(words)
    online = read(f"{ROOT}/sys/devices/virtual/mcos/mcos0/sys/devices/system/cpu/online")
    cpus = os.environ["LWK_CPUS"] = os.environ.get("FLIB_AFFINITY_ON_PROCESS", "")
    if int(options["-n"]) > 1 and not cpus:
        sys.exit("mcexec: timed out waiting for the other children of its parent")
    if not cpus_in(cpus) <= cpus_in(online):
        sys.exit("mcexec: no such CPU")
    os.execvp(command[0], command)


if __name__ == "__main__":
    program = os.path.basename(sys.argv[0])
    with open(f"{ROOT}/calls", "a") as calls:
        calls.write(json.dumps([program, *sys.argv[1:]]) + "\n")
    {"yod": yod, "lwkctl": lwkctl, "mcexec": mcexec}[program](sys.argv[1:])
