"""`export`, on nodes that have networks of their own and cannot see the caller's files."""

import errno
import os
import signal
import subprocess

import psutil
import pytest

from harness.cluster import UEM, finish
from harness.needs import need_program
from harness.waiting import eventually
from uemfs.client.session import Session

MAKEFILE = """
hello: main.o lib/words.o
\tcc -o $@ $^
"""
OPERATIONS = r"""
mkdir -p d/e; echo one > d/e/f; echo two >> d/e/f; mv d renamed; ln renamed/e/f hard
ln -s renamed/e/f soft; cat soft hard; readlink soft; chmod 640 hard; truncate -s 5 hard
touch -d @1000000000 hard; stat -c '%a %s %Y %h' renamed/e/f; mkfifo pipe; ls -aF
exec 3<>gone; rm gone; echo kept >&3; stat -L -c '%s %h' /dev/fd/3
echo old > a; exec 4<a; echo newer > b; mv b a; cat <&4; cat a
rmdir renamed 2>&1 || true; cat missing 2>&1 || true; mkdir many; cd many
for n in $(seq 60); do : > "a name of some length, $(printf '\377') $n"; done; ls | wc -l
cd ..; rm -r many; seq 300000 > big; cp big copy; cksum copy; sync copy
"""


def export_servers(site):
    found = psutil.process_iter(["cmdline", "environ"])
    return [
        it
        for it in found
        if "uemfs.export.caller.process" in (it.info["cmdline"] or ())
        and (it.info["environ"] or {}).get("UEM_ADDR") == site.socket()
    ]


def test_make_builds_on_a_remote_node_and_the_results_appear_here(site, here):
    need_program("make"), need_program("cc")
    (here / "lib").mkdir()
    (here / "Makefile").write_text(MAKEFILE)
    (here / "main.c").write_text("int puts(); extern char w[]; int main() { puts(w); return 0; }")
    (here / "lib/words.c").write_text('char w[] = "built elsewhere";')
    assert "cannot enter the directory" in site.run(here, "make", status=126).stderr
    site.run(here, "--export", "make", "-j2", "CFLAGS=-w")
    assert subprocess.check_output(here / "hello") == b"built elsewhere\n"
    assert site.run(here, "--export", "sh", "-c", "make -q && ./hello").stdout.startswith("built")


def test_it_behaves_as_a_local_directory_does(site, here, tmp_path):
    script = "env", "LC_ALL=C", "bash", "-ec", OPERATIONS
    local = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert site.run(here, "--export", *script).stdout == local.stdout
    assert sorted(os.listdir(here)) == sorted(os.listdir(tmp_path))
    assert (here / "copy").read_bytes() == (tmp_path / "copy").read_bytes()


def test_neither_dot_dot_nor_a_link_reaches_outside(site, here):
    secret = here.parent / "secret"
    secret.write_text("swordfish")
    (here / "relative").symlink_to("../secret")
    (here / "absolute").symlink_to(secret)
    (here / "up").symlink_to("..")
    script = f"""ln -s {secret} made; ls ..
        for it in ../secret relative absolute up/secret made; do cat $it; done
        echo spoilt > relative; echo planted > ../planted"""
    ran = site.run(here, "--export", "sh", "-c", script)
    assert ran.stdout == "work\n" and ran.stderr.count("No such file") == 5
    assert secret.read_text() == "swordfish" and not (here.parent / "planted").exists()


def test_a_shell_exports_through_the_mount_with_streams_inside(site, here):
    (here / "in").write_text("b\na\n")
    script = f"""cd {here}; id=$(cat $UEM_ROOT/cloud/num=2/clone); ctl=$UEM_ROOT/$id/ctl
        echo export . > $ctl; echo stdin in > $ctl; echo 'stdout out.%{{rank}}' > $ctl
        echo exec sort > $ctl; cat $UEM_ROOT/$id/wait out.0 out.1"""
    assert site.sh(script) == "0\na\nb\na\nb\n"
    site.sh(f"cd {here}; printf 'export {here}\\nexec touch made\\n' > $UEM_ROOT/clone")
    eventually((here / "made").exists)
    mount = psutil.Process(site.running["mount"].pid)
    eventually(mount.children, lambda children: not children)


def test_uem_write_serves_a_task_list_until_it_ends(site, here):
    job = site.uem("cat", "cloud/clone", cwd=here).stdout.strip()
    site.uem("write", f"proc/{job}/ctl", "export", ".", cwd=here)
    assert len(export_servers(site)) == 1
    site.write(f"proc/{job}/tasks", "touch a\ntouch b\n")
    assert site.wait(job) == 0 and sorted(os.listdir(here)) == ["a", "b"]
    eventually(lambda: export_servers(site), lambda found: not found)


def test_a_write_arrives_while_its_file_is_open_and_one_that_is_lost_is_reported(site, here):
    script = "exec 3>log; echo early >&3; read line; head -c 3000000 /dev/zero > big"
    limited = "env", "UEM_ULIMIT=fsize=unlimited", "prlimit", "--fsize=1000000", UEM
    caller = site.spawn(*limited, "run", "--export", "sh", "-c", script, cwd=here)
    eventually((here / "log").read_text, "early\n".__eq__)
    assert "File too large" in finish(caller, 1, "go on\n").stderr


def test_a_job_that_waits_for_a_frozen_caller_can_be_killed(site, here):
    job = site.uem("cat", "cloud/clone", cwd=here).stdout.strip()
    site.uem("write", f"proc/{job}/ctl", input="export .\nsh echo; read line; exec ls\n", cwd=here)
    eventually(lambda: site.read(f"proc/{job}/log/stdout"))
    (server,) = export_servers(site)
    server.suspend()
    try:
        site.write(f"proc/{job}/stdin", "go on\n")
        node = site.info(f"proc/{job}")["nodes"]
        site.await_blocked("loans/", via=node)
        site.write(f"proc/{job}/ctl", "kill\n")
        assert site.wait(job) == 128 + signal.SIGTERM
    finally:
        server.resume()


@pytest.mark.parametrize(
    ("words", "number", "sentence"),
    [
        (["export", "/no/such"], errno.ENOENT, "cannot export '/no/such': No such file"),
        (["export", "/etc/passwd"], errno.ENOTDIR, "cannot export '/etc/passwd'"),
        (["export", "/tmp/.."], errno.EINVAL, "needs its node's own"),
        (["export", "a", "b"], errno.EINVAL, "usage: export PATH"),
        (["stage", "/dev/null"], errno.EINVAL, "neither a plain file nor a directory"),
        (["stage", ""], errno.EINVAL, "a path is empty"),
    ],
)
def test_a_wrong_path_is_refused_and_changes_nothing(site, words, number, sentence):
    with site.connect() as api, api.allocate() as job:
        with pytest.raises(OSError, match=sentence) as refusal:
            job.ctl(*words)
        assert refusal.value.errno == number and sentence in site.read("errors")
        job.exec("true")
        assert job.wait() == 0


def test_a_client_that_cannot_serve_files_is_told_so(site, here):
    job, session = site.start(), Session(site.socket())
    with pytest.raises(OSError, match="needs a client that serves"):
        session.write_file(f"proc/{job}/ctl", b"export /tmp\n")
    session.close()


# For 5 s after its start a daemon waits for export servers to return, so these two come last.
def test_once_the_caller_has_left_the_job_gets_errors(site, here):
    (here / "file").write_text("there\n")
    with site.connect() as api:
        job = api.allocate()
        job.ctl("export", here)
        job.ctl("dir", here)
        job.exec("sh", "-c", "echo $(cat file); read line; cat file; ls")
        job.detach()
        assert next(job.stream()) == b"there\n"
    site.write(f"proc/{job.id}/stdin", "go on\n")
    assert site.wait(job.id) != 0
    assert site.read(f"proc/{job.id}/stderr").count("not connected") == 2


def test_it_is_live_both_ways_and_outlasts_restarts(site, here):
    script = "while read line; do cat question; echo $line > answer; echo .; done"
    options = "--on", "name=n2", "--name", "two words", "--export"
    caller = site.spawn(UEM, "run", *options, "sh", "-c", script, cwd=here)
    for turn, daemon in enumerate((None, "n2", "root")):
        if daemon:
            site.restart(daemon)
        (here / "question").write_text("?" * turn)
        print(turn, file=caller.stdin, flush=True)
        assert caller.stdout.readline() == "?" * turn + ".\n"
        assert (here / "answer").read_text() == f"{turn}\n"
    assert "two words" in site.uem("ps").stdout
    finish(caller)
