"""`uem batch`, checkpoints, and the variables of a member."""

import json
import sys

import psutil
import pytest

from harness.cluster import Cluster
from harness.waiting import eventually
from uemfs.cli.directives import with_directives
from uemfs.cli.parser import Misuse
from uemfs.cli.submit import batch
from uemfs.model import events as job_events
from uemfs.model.job import JobState
from uemfs.model.outcome import Outcome
from uemfs.model.resources import Ticket
from uemfs.peer.network import host_towards

SCRIPT = """#!/bin/bash -e
# What it needs:
#UEM --on num=2/cpus=2  # don't ask for more
#UEM --name "two words #1" --on=time=10m
##UEM --retry 9
#uem run ./old
#SBATCH --time=5
cat > inner.sh <<'END'
#UEM --on gpus=8
END
"""
SAVED_AS = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "blank lines": lambda text: b"\n" + text.replace(b"\n#UEM", b"\n \n\t#UEM", 2),
    "lower case": lambda text: text.replace(b"#UEM", b"#uem"),
    "from a web page": lambda text: text.replace(b"#UEM ", "#UEM\N{NO-BREAK SPACE}".encode()),
}
# It gets one step further in each attempt, and needs three.
SAVING = """n=$(cat saved 2> /dev/null || echo 0)
trap 'echo $((n + 1)) > saved; kill $!; exit' USR1
echo attempt $UEM_ATTEMPT from $n
[ $n -ge 3 ] || { sleep 600 & wait; }
"""


def options_of(text, *words):
    return with_directives(batch, batch.parse(list(words))[0], text, "job.sh")


def submit(cluster, script, *words):
    return cluster.uem("batch", *words, input=script).stdout.strip()


def output(cluster, job, status=0):
    assert cluster.wait(job) == status, cluster.info(f"proc/{job}")["reason"]
    return cluster.uem("logs", job).stdout


@pytest.mark.parametrize("way", SAVED_AS)
def test_directives_as_people_save_them(way):
    options = options_of(SAVED_AS[way](SCRIPT.encode()))
    assert (options.on, options.name) == ("num=2/cpus=2/time=10m", "two words #1")
    assert options.retry is None


def test_the_command_line_overrides_term_by_term():
    options = options_of(b"#UEM --retry 3\n" + SCRIPT.encode(), "--on", "TIME=1h", "--retry", "0")
    assert (options.on, options.retry) == ("num=2/cpus=2/TIME=1h", 0)


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("#UEM --nodes 2", "line 2 of job.sh: there is no option --nodes .*--on num="),
        ("#UEM cpus=2", "line 2 .*did you mean --on cpus=2"),
        ("#UEM --on time=10", "line 2 .*bad term 'time=10'"),
        ("#UEM --warn USR3@1m", "line 2 .*no signal 'USR3'"),
        ("#UEM --name 'x", "line 2 .*unbalanced '"),
        ("#UEM --help", "line 2 .*only on the command line"),
        ("cd /\n#UEM --retry 1", "line 3 .*follows a command"),
        ("#PBS -l walltime=5", "line 2 .*#PBS lines are not read"),
    ],
)
def test_a_bad_directive_is_refused_by_name_and_line(lines, complaint):
    with pytest.raises(Misuse, match=complaint):
        options_of(f"#!/bin/sh\n{lines}\ntrue\n".encode())


def test_a_script_is_copied_at_submission_and_runs_under_its_interpreter(cluster, tmp_path):
    path, gate = tmp_path / "job.py", cluster.start(directory="queue")
    text = f"\ufeff#!{sys.executable} -S\n#UEM --on after={gate}\nimport sys\nprint(sys.argv[1:])\n"
    path.write_bytes(text.replace("\n", "\r\n").encode())
    assert "uem batch" in cluster.uem("submit", sys.executable, path, status=2).stderr
    job = cluster.uem("batch", path, "a b", "--on").stdout.strip()
    path.write_text("echo the wrong one")
    cluster.write(f"proc/{gate}/ctl", "exec true\n")
    assert output(cluster, job) == "['a b', '--on']\n"
    assert cluster.info(f"proc/{job}")["name"] == "job.py"
    eventually(lambda: not [*cluster.dir.glob("*/socket.scripts/*")])


def test_a_script_runs_once_and_its_jobs_use_the_allocation(cluster):
    script = """#UEM --on num=2/cpus=4 --procs 2
    echo $UEM_NODES $UEM_NODE $UEM_CPUS
    uem run -- sh -c 'echo $UEM_NODE $UEM_LOCAL_RANK $UEM_CPUS' | sort | xargs
    uem map -q 'uem cat proc/$UEM_JOB/info | grep ^terms= #' ::: x
    uem run --on cpus=5 true 2>&1
    printf unfinished; exit 3"""
    job = submit(cluster, script)
    first, members, terms, refusal, last = output(cluster, job, 3).split("\n")
    nodes = cluster.info(f"proc/{job}")["nodes"].split(",")
    assert first == f"{','.join(nodes)} {nodes[0]} 4" and last == "unfinished"
    assert members == " ".join(f"{node} {rank} 2" for node in sorted(nodes) for rank in (0, 1))
    assert terms == f"terms=in={job}/num=2/cpus=all/gpus=0" and "too small" in refusal
    assert cluster.uem("status", job).stdout == "failed exit=3\n"


def test_a_script_that_succeeds_on_several_nodes_is_not_doomed(cluster):
    job = submit(cluster, "true", "--on=num=2")
    assert output(cluster, job) == ""
    assert "doomed" not in cluster.read(f"proc/{job}/events")


@pytest.mark.parametrize("own", [Outcome("done", 0), Outcome("failed", 3)])
def test_a_node_that_is_lost_after_the_scripts_end_does_not_change_its_status(own):
    state = JobState("root.1", job_events.Submitted("u", ("num=2",), "queue"), 0, script=b"true")
    for event in (
        job_events.Placed(Ticket("root.1", "x", 1), ("a", "b"), {"cpus": 1}),
        job_events.Exited(0, own),
        job_events.Aborted(own.state, ""),
        job_events.Exited(1, Outcome("lost", 255)),
    ):
        state.apply(event, 1)
    assert (state.verdict().state, state.verdict().exit) == (own.state, own.exit)


def test_stop_suspends_the_jobs_of_a_script_on_all_its_nodes(cluster):
    job = submit(cluster, "uem run -- sh -c 'echo $$; exec sleep 600'", "--on=num=2")
    pids = eventually(lambda: cluster.read(f"proc/{job}/log/stdout").split(), lambda it: it[1:])
    for verb, status in ("stop", "stopped"), ("start", "sleeping"):
        cluster.write(f"proc/{job}/ctl", f"{verb}\n")
        eventually(lambda: {psutil.Process(int(it)).status() for it in pids}, {status}.__eq__)


def test_the_jobs_of_an_element_know_its_index(cluster):
    job = submit(cluster, "uem run -- printenv UEM_TASK UEM_ATTEMPT", "--array=7")
    assert output(cluster, job) == "7\n1\n"


def test_a_script_keeps_its_nodes_through_restarts_and_signals_and_ends_with_one():
    script = """trap 'kill $!' USR1; sleep 600 & echo ready; wait
    uem run -- echo here; sleep 600"""
    with Cluster(nodes=2, mount=False) as cluster:
        job = submit(cluster, script, "--on", "num=2")
        eventually(lambda: cluster.read(f"proc/{job}/log/stdout"))
        first, second = cluster.info(f"proc/{job}")["nodes"].split(",")
        for daemon in "root", second:
            cluster.kill(daemon)
        for daemon in "root", second:
            cluster.restart(daemon)
        for node in first, second:
            cluster.await_info(f"nodes/{node}", state="up")
        cluster.write(f"proc/{job}/ctl", "signal USR1\n")
        eventually(lambda: cluster.read(f"proc/{job}/log/stdout") == "ready\nhere\nhere\n")
        cluster.write(f"proc/{job}/1/ctl", "kill\n")
        assert cluster.wait(job) == 143
        assert f"rank 1 on {second}" in cluster.info(f"proc/{job}")["reason"]


def test_the_tree_refuses_what_is_no_script(cluster):
    job = cluster.start(directory="queue")
    for text, line, complaint in (
        (b"", "batch", "first write the script"),
        ("echo".encode("utf-16"), "batch", "UTF-16"),
        (b"echo", "exec true", "has a script"),
        (b"echo", "grace 1h", "max_grace is 300 s"),
        (b"echo", "warn KILL@1m", "no program can catch"),
        (b"echo", "mpi\nbatch", "runs once"),
    ):
        cluster.write(f"proc/{job}/script", text)
        with pytest.raises(OSError, match=complaint):
            cluster.write(f"proc/{job}/ctl", f"{line}\n")
    assert cluster.read(f"proc/{job}/script") == "echo"


def test_a_program_saves_on_a_warning_and_finishes_over_three_limits(cluster, tmp_path):
    """A warning that came before the `trap` would be one more attempt, so some are to spare."""
    (tmp_path / "saving.sh").write_text(SAVING)
    script = f"""cd {tmp_path}; mkdir tree command; cd tree
    id=$(cat {cluster.root}/queue/time=1m/clone); job={cluster.root}/proc/$id
    cat ../saving.sh > $job/script
    printf '%s\\n' 'warn USR1@59.5s' 'retry 20' 'retry_on timeout' batch > $job/ctl
    cd ../command
    echo $id $(uem batch --on time=1m --warn USR1@59.5s --retry 20 --retry-on timeout ../saving.sh)
    """
    for job in cluster.sh(script).split():
        lines = output(cluster, job).splitlines()
        attempts = int(cluster.info(f"proc/{job}")["attempt"])
        assert attempts >= 4 and lines[-1].startswith(f"attempt {attempts} from")
        events = map(json.loads, cluster.read(f"proc/{job}/events").splitlines())
        assert all("warning" in it["reason"] for it in events if it["event"] == "retried")


def test_the_warning_moves_with_the_limit_and_reaches_only_the_first_process(cluster):
    script = "trap 'kill -0 $! && echo warned' USR1; sleep 600 & echo ready; until wait; do :; done"
    job = submit(cluster, script, "--on", "time=2h", "--warn", "USR1@1h")
    eventually(lambda: cluster.read(f"proc/{job}/log/stdout") == "ready\n")
    for count in 1, 2:
        cluster.write(f"proc/{job}/ctl", "set time=3h\nset time=1h\n")
        wanted = "ready\n" + "warned\n" * count
        eventually(lambda: cluster.read(f"proc/{job}/log/stdout"), wanted.__eq__)


def test_grace_outlasts_the_nodes_own_and_a_timeout_is_retried(cluster):
    script = "trap 'sleep 5.5; echo saved; exit 7' TERM; sleep 600 & echo ready; wait"
    job = submit(cluster, script, "--grace=1m")
    eventually(lambda: cluster.read(f"proc/{job}/log/stdout"))
    cluster.uem("kill", job)
    options = "--on=time=1s", "--retry=20", "--retry-on=timeout"
    cluster.uem("run", *options, "sh", "-c", "[ $UEM_ATTEMPT -gt 1 ] || sleep 600")
    assert output(cluster, job, 7) == "ready\nsaved\n"


def test_members_meet_at_the_master_address(cluster):
    program = """if True:
    import os, socket, time
    address = os.environ["UEM_MASTER_ADDR"], int(os.environ["UEM_MASTER_PORT"])
    if os.environ["UEM_RANK"] == "0":
        server = socket.create_server(address)
        print(sorted(int(server.accept()[0].recv(9)) for _ in range(3)))
    else:
        while (client := socket.socket()).connect_ex(address):
            time.sleep(0.05)
        client.send(os.environ["UEM_RANK"].encode())"""
    for terms, procs in ("num=2", "2"), ("num=1", "4"):
        words = "--on", terms, "--procs", procs, "--failfast", sys.executable, "-Sc", program
        assert output(cluster, cluster.uem("submit", *words).stdout.strip()) == "[1, 2, 3]\n"


def test_the_master_address_is_the_one_on_the_registrys_network():
    own = "192.0.2.1:7564", "127.0.0.1:7564"
    assert host_towards(own, ["127.0.0.2:7565"]) == "127.0.0.1"
    assert host_towards(own, ["head:7565", "127.0.0.1:7565"]) == "192.0.2.1"
    assert host_towards(["[::1]:7564"], []) == "::1"
