"""What a program starts with, and why it may not start."""

import asyncio
import errno
import os
import pwd

import pytest

from harness.needs import need_root
from tests.node.members import ME


@pytest.mark.parametrize(
    ("script", "state", "status", "reason"),
    [
        ("true", "done", 0, ""),
        ("exit 3", "failed", 3, ""),
        ("exit 255", "failed", 255, ""),
        ("kill -USR1 $$", "failed", 138, "ended by signal 10 (User defined signal 1)"),
        ("kill -PIPE $$", "failed", 141, "ended by signal 13 (Broken pipe)"),
        ("kill -TERM 0", "failed", 143, "ended by signal 15 (Terminated)"),
    ],
)
async def test_the_exit_status_is_the_programs(node, script, state, status, reason):
    outcome, _ = await node.run("sh", "-c", script)
    assert (outcome.state, outcome.exit, outcome.reason) == (state, status, reason)


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b"#!/bin/sh\n", 0o644, "it is not executable; `chmod +x`"),
        (b"\x7fELF nonsense", 0o755, "neither a binary for this machine nor a script"),
        (b"#!/no/such/shell\n", 0o755, "the interpreter that it names is missing"),
        (b"#!/bin/sh\r\n", 0o755, "it has CRLF line ends"),
    ],
)
@pytest.mark.parametrize("name", ["./program", "program"])
async def test_a_file_that_cannot_run_gives_126(node, tmp_path, name, content, mode, cause):
    (tmp_path / "program").write_bytes(content)
    (tmp_path / "program").chmod(mode)
    outcome, _ = await node.run(name, directory=str(tmp_path), environment={"PATH": str(tmp_path)})
    assert (outcome.state, outcome.exit) == ("failed", 126)
    assert repr(name) in outcome.reason and cause in outcome.reason


@pytest.mark.parametrize(
    ("argv", "options", "status", "number", "named"),
    [
        (["no-such"], {}, 127, errno.ENOENT, "'no-such': no such program in the job's PATH"),
        (["/no/such"], {}, 127, errno.ENOENT, "'/no/such': No such file"),
        ([""], {}, 127, errno.ENOENT, "''"),
        (["\x1b[2J\udcff"], {}, 127, errno.ENOENT, r"'\x1b[2J\udcff'"),
        (["/tmp"], {}, 126, errno.EACCES, "'/tmp'"),
        ([], {}, 126, errno.EINVAL, "the command is empty"),
        (["echo", "a\0b"], {}, 126, errno.EINVAL, "null byte"),
        (["echo", "x" * 200_000], {}, 126, errno.E2BIG, "too long"),
        (["true"], {"overrides": {"A=B": ""}}, 126, errno.EINVAL, "variable name"),
        (["true"], {"directory": "/no/such"}, 126, errno.ENOENT, "directory '/no/such'"),
        (["true"], {"directory": "/" + "é" * 5000}, 126, errno.ENAMETOOLONG, "too long"),
        (["true"], {"stdin": "no/in"}, 126, errno.ENOENT, "'no/in' as stdin"),
        (["true"], {"stdout": "missing/dir/out"}, 126, errno.ENOENT, "'missing/dir/out' as stdout"),
        (["true"], {"stderr": "/tmp"}, 126, errno.EISDIR, "'/tmp' as stderr"),
        (["true"], {"user": "no-such-user"}, 126, errno.EACCES, "'no-such-user' has no account"),
    ],
)
async def test_a_failed_start_names_its_cause(node, argv, options, status, number, named):
    member = await node.start(*argv, **options)
    outcome = await member.ended()
    assert (outcome.state, outcome.exit, outcome.errno) == ("failed", status, number)
    assert named in outcome.reason
    assert (await node.adopt(member.key)).process.outcome == outcome


async def test_arguments_arrive_unchanged(node):
    words = ["a b", "", "$HOME", "x && y", "two\nlines", "*", "é", "\udcff", "'\"\\", "-n"]
    _, printed = await node.run("printf", r"%s\0", *words)
    assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


async def test_the_environment_is_the_one_given(node):
    given = {"A": "1\n2", "B": "old", "BYTES": "\udcff", "PWD": "/elsewhere"}
    _, printed = await node.run(
        "env", "-0", environment=given, overrides={"B": "new", "EMPTY": ""}, directory="/tmp"
    )
    expected = [b"A=1\n2", b"B=new", b"BYTES=\xff", b"EMPTY=", b"PWD=/tmp"]
    assert sorted(printed.split(b"\0")[:-1]) == expected


async def test_the_defaults_are_those_of_a_login(node):
    _, printed = await node.run("sh", "-c", 'echo "$USER $HOME $(pwd -P)"', directory="")
    home = pwd.getpwnam(ME).pw_dir
    assert printed.decode() == f"{ME} {home} {os.path.realpath(home)}\n"


async def test_nothing_of_the_daemon_is_inherited(node):
    _, descriptors = await node.run("ls", "/proc/self/fd")
    assert descriptors.split() == [b"0", b"1", b"2", b"3"]  # the last is the listing's own
    _, masks = await node.run("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status")
    of_libc = 0b11 << 31  # it keeps signals 32 and 33 for itself
    assert [int(mask, 16) & ~of_libc for mask in masks.split()[1::2]] == [0, 0]


async def test_the_umask_applies_to_the_program_and_its_named_output(node, tmp_path):
    await node.run("sh", "-c", "umask", umask=0o027, stdout="out", directory=str(tmp_path))
    assert (tmp_path / "out").read_text() == "0027\n"
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o640


async def test_a_key_starts_its_command_once(node, tmp_path):
    def start():
        return node.sh("echo ran >> runs", key="a/b c.1", directory=str(tmp_path))

    first, second = await asyncio.gather(start(), start())
    outcome = await first.ended()
    assert second.process is first.process
    assert (await start()).process.outcome == outcome
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert "a/b c.1" in node.runner.keys()  # noqa: SIM118


async def test_many_start_at_once(node):
    results = await asyncio.gather(*(node.run("echo", str(n)) for n in range(300)))
    assert [printed for _, printed in results] == [b"%d\n" % n for n in range(300)]


async def test_another_users_files_are_opened_as_that_user(node, public):
    need_root()
    secret = public / "secret"
    secret.write_text("root's")
    secret.chmod(0o660)
    for stream in ("stdin", "stdout", "stderr"):
        outcome, _ = await node.run("id", user="nobody", **{stream: str(secret)})
        assert (outcome.exit, outcome.errno) == (126, errno.EACCES)
    assert secret.read_text() == "root's"
    outcome, _ = await node.run("id", user="nobody", directory=str(node.directory))
    assert (outcome.exit, outcome.errno) == (126, errno.EACCES)

    await node.run("id", "-un", user="nobody", stdout=str(public / "out"))
    assert ((public / "out").read_text(), (public / "out").owner()) == ("nobody\n", "nobody")


async def test_another_user_can_reopen_their_streams(node):
    need_root()
    _, printed = await node.run("sh", "-c", "echo again > /dev/stdout", user="nobody")
    assert printed == b"again\n"
