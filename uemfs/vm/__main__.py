"""python -m uemfs.vm IMAGE_OR_XML [K=V...]"""

import errno
import os
import signal
import sys

from uemfs.vm import domain, kvm, monitor, options, processor, qemu
from uemfs.vm.resources import VmResources

NOT_RUNNABLE = 126
NOT_FOUND = 127
MAX_REASON_BYTES = 1000


class StartPipe:
    """The job has started once this descriptor closes, and has failed if it is written to."""

    def __init__(self) -> None:
        number = os.environ.pop("UEM_START_FD", None)
        self._descriptor = None if number is None else int(number)

    def succeed(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None

    def fail(self, number: int, cause: str) -> int:
        status = NOT_FOUND if number == errno.ENOENT else NOT_RUNNABLE
        reason = f"cannot boot: {cause}".encode(errors="backslashreplace")
        if self._descriptor is None or len(reason) > MAX_REASON_BYTES:
            sys.stderr.buffer.write(reason + b"\n")
        if self._descriptor is not None:
            os.write(self._descriptor, b"%d %d %b" % (status, number, reason[:MAX_REASON_BYTES]))
        return status


def main(arguments: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    start = StartPipe()
    try:
        resources = VmResources.of(os.environ)
        machine = options.read(arguments, resources)
        program = qemu.find()
        machine.notes += domain.unplug_missing_networks(machine)
        has_kvm = kvm.is_chosen(machine.accel, program)
        machine.notes += processor.drop_missing_features(machine.cpu, program, has_kvm)
        argv = [program, *qemu.arguments(machine, resources, has_kvm)]
        for note in (*machine.notes, *resources.shortfalls(machine)):
            monitor.print_note(note)
        return monitor.run(argv, qemu.unplugged(machine), start.succeed)
    except ValueError as error:
        return start.fail(errno.EINVAL, str(error))
    except OSError as error:
        culprit = "" if error.filename is None else f"{error.filename!r}: "
        return start.fail(error.errno or errno.EIO, f"{culprit}{error.strerror}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
