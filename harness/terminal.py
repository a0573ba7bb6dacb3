"""A real terminal for a test to type at."""

import fcntl
import os
import select
import termios

from harness.waiting import eventually


class Window:
    """A terminal in which a command runs, as under sshd or xterm."""

    def __init__(self, cluster, *argv, term="dumb"):
        self.master, self.device = os.openpty()
        termios.tcsetwinsize(self.master, (31, 97))
        self.settings = termios.tcgetattr(self.device)
        self.child = cluster.spawn(
            *argv,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
            process_group=None,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            env={"PS1": "ready> ", "TERM": term},
        )
        self._shown = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.master)
        os.close(self.device)

    def type(self, keys):
        os.write(self.master, keys)

    def expect(self, text):
        def shown():
            while select.select([self.master], [], [], 0)[0]:
                self._shown += os.read(self.master, 65536)
            return self._shown

        self._shown = eventually(shown, lambda seen: text in seen).partition(text)[2]
