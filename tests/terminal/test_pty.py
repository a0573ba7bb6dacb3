"""`pty`, and `uem run --pty` under a real terminal."""

import subprocess
import termios

import pytest

from harness.cluster import UEM, Cluster
from harness.needs import need_program
from harness.terminal import Window


@pytest.fixture
def shell(cluster):
    with Window(cluster, UEM, "run", "--pty", "--on", "name=b", "bash", "--norc") as window:
        window.expect(b"ready> ")
        yield window


def test_an_interactive_shell(shell):
    shell.type(b"echo $UEM_NODE $(stty size) $(echo own > /dev/tty)\r")
    shell.expect(b"own\r\nb 31 97\r\n")
    termios.tcsetwinsize(shell.master, (40, 120))
    shell.type(b"until [ \"$(stty size)\" = '40 120' ]; do sleep 0.02; done; echo re''sized\r")
    shell.expect(b"resized")
    for key, status in ((b"\x03", b"130"), (b"\x1a", b"148")):
        shell.type(b"sh -c 'echo a\"\"sleep; exec sleep 1d'\r")
        shell.expect(b"asleep")
        shell.type(key)
        shell.expect(b"ready> ")
        shell.type(b"echo status=$?\r")
        shell.expect(b"status=" + status)
    shell.type(b"exec sh -c 'exit 7'\r")
    assert shell.child.wait(30) == 7
    assert termios.tcgetattr(shell.device) == shell.settings


def test_an_editor_and_a_pager(cluster, tmp_path):
    (tmp_path / "text").write_text("".join(f"line {it}.\n" for it in range(1, 200)))
    vim, less = need_program("vim"), need_program("less")
    line = f"cd {tmp_path}; {vim} -u NONE -i NONE -n text && LESSHISTFILE=- LESS= {less} text"
    with Window(cluster, UEM, "run", "--pty", "sh", "-c", line, term="vt100") as window:
        window.expect(b"line 30.")
        termios.tcsetwinsize(window.master, (50, 97))
        window.expect(b"line 49.")
        window.type("Gothe énd\x1b:wq\r".encode())
        window.expect(b"written")
        window.expect(b"line 49.")
        window.type(b"G")
        window.expect("the énd".encode())
        window.type(b"q")
        assert window.child.wait(30) == 0
        assert termios.tcgetattr(window.device) == window.settings


def test_kill_hangs_the_shell_up_and_the_terminal_is_restored(cluster, shell):
    with cluster.connect() as api:
        (job,) = api.jobs("state=running")
        api.job(job["id"]).kill()
    assert shell.child.wait(30) == 129
    assert termios.tcgetattr(shell.device) == shell.settings


@pytest.mark.parametrize("text", ["one\n", "no newline"])
def test_the_end_of_input_is_ctrl_d(cluster, text):
    done = cluster.uem("run", "--pty", "sh", "-c", "test -t 2 && wc -c", input=text)
    assert done.stdout.endswith(f"{len(text)}\n")


def test_with_no_input_it_still_has_its_keyboard(cluster):
    done = cluster.uem("run", "--pty", "sh", "-c", "stty size; cat", stdin=subprocess.DEVNULL)
    assert done.stdout == "24 80\n"


def test_all_output_arrives_and_a_file_stays_a_file(cluster):
    path = cluster.scratch / "pty-errors"
    job = cluster.start("pty 10 20", f"stderr {path}", "sh stty size >&2; seq 50000")
    assert cluster.read(f"proc/{job}/stdout").split() == [str(it + 1) for it in range(50000)]
    assert path.read_text() == "10 20\n"


@pytest.mark.parametrize("line", ["pty 24", "pty 0 80", "pty wide tall", "pty 24 70000"])
def test_a_bad_window_is_refused(cluster, line):
    with pytest.raises(OSError, match="pty: "):
        cluster.start(line)


def test_a_terminal_outlasts_a_restart_of_every_daemon():
    with (
        Cluster(nodes=1, mount=False) as cluster,
        Window(cluster, UEM, "run", "--pty", "bash", "--norc") as window,
    ):
        window.expect(b"ready> ")
        for name in ("n1", "root"):
            cluster.restart(name)
            window.type(f"echo after''wards {name}\r".encode())
            window.expect(f"afterwards {name}".encode())
