"""Real MPI programs: MPICH's through PMI, and Open MPI's through the example's recipe."""

import subprocess
from pathlib import Path

import pytest

from harness.cluster import Cluster, finish
from harness.needs import need_program
from harness.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_LOOPBACK = {
    "UCX_NET_DEVICES": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
FAULTY = r"""
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <omp.h>
#include <unistd.h>
/* Else a rank that is still in MPI_Init fails to connect to the faulty one, and aborts first. */
static void await_all(char **argv) {
    char path[4096];
    int flag;
    snprintf(path, sizeof path, "%s.%s.%s", argv[0], argv[1], getenv("UEM_JOB"));
    int roll = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
    write(roll, ".", 1);
    for (; lseek(roll, 0, SEEK_END) < atoi(getenv("PMI_SIZE")); usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &flag, MPI_STATUS_IGNORE);
}
int main(int argc, char **argv) {
    int mine = atoi(getenv("PMI_RANK")) == 1, local;
    MPI_Comm node;
    if (mine && !strcmp(argv[1], "early")) return 0;
    MPI_Init(&argc, &argv);
    if (!strcmp(argv[1], "hybrid")) {
        MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
        MPI_Comm_size(node, &local);
        printf("%d ranks here, %d threads\n", local, omp_get_max_threads());
        return MPI_Finalize();
    }
    await_all(argv);
    if (mine && !strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_WORLD, 42);
    if (mine && !strcmp(argv[1], "die")) raise(SIGKILL);
    if (mine && !strcmp(argv[1], "leave")) _exit(0);
    pause();
}
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mpi")
    (directory / "faulty.c").write_text(FAULTY)
    for name, compiler, *sources in (
        ("allreduce", "mpicc.mpich", EXAMPLES / "allreduce.c"),
        ("open-allreduce", "mpicc.openmpi", EXAMPLES / "allreduce.c"),
        ("faulty", "mpicc.mpich", "-fopenmp", directory / "faulty.c"),
    ):
        subprocess.run([need_program(compiler), "-o", directory / name, *sources], check=True)
    return directory


def mpi(cluster, *arguments, status=0):
    options = "--mpi", "--on", "name=a,b/num=2"
    return cluster.uem("run", *options, *arguments, env=ON_LOOPBACK, status=status)


def test_all_reduce_on_four_ranks_across_two_nodes(cluster, programs):
    lines = sorted(mpi(cluster, "--procs", 2, programs / "allreduce").stdout.splitlines())
    nodes = "".join(line.split()[5][0] for line in lines)
    assert nodes in ("aabb", "bbaa")
    assert lines == [f"rank {it} of 4 on {nodes[it]}: sum 10" for it in range(4)]


def test_procs_and_threads(cluster, programs):
    done = mpi(cluster, "--procs", 2, "--threads", 2, programs / "faulty", "hybrid")
    assert done.stdout.splitlines() == ["2 ranks here, 2 threads"] * 4


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("abort", 42, "it called MPI_Abort with code 42"),
        ("die", 137, "ended by signal 9"),
        ("leave", 1, "without calling MPI_Finalize"),
        ("early", 1, "exited while the others waited"),
    ],
)
def test_one_rank_ends_the_job(cluster, programs, fault, status, reason):
    complaint = mpi(cluster, programs / "faulty", fault, status=status).stderr.splitlines()[-1]
    assert "rank 1 " in complaint and reason in complaint


def test_a_program_without_mpi_runs_as_usual(cluster):
    assert mpi(cluster, "sh", "-c", "echo $PMI_SIZE").stdout == "2\n2\n"


def test_a_request_that_is_not_served_ends_the_job(cluster):
    done = mpi(cluster, "sh", "-c", "echo mcmd=spawn >&$PMI_FD; sleep 1d", status=143)
    assert "not served" in done.stderr


def test_ranks_meet_across_restarts_of_every_daemon():
    script = """
        ask() { echo "cmd=$*" >&$PMI_FD; read -r answer <&$PMI_FD; }
        ask put kvsname=k key=key$PMI_RANK value=from $PMI_RANK; echo put
        [ $PMI_RANK = 0 ] || read -r go
        ask barrier_in; echo passed
        read -r go
        ask get kvsname=k key=key$((1 - PMI_RANK)); echo "${answer#*value=}"
        ask get kvsname=k key=missing; echo "$answer"
    """
    with Cluster(nodes=2, mount=False) as cluster, cluster.connect() as api:
        job = api.job(cluster.start("mpi", on="num=2"))
        job.exec("sh", "-c", script)
        for word, members in (("put", ["1"]), ("passed", ["0", "1"])):
            path = f"proc/{job.id}/log/stdout"
            eventually(lambda path=path, word=word: cluster.read(path).count(word) == 2)
            for name in ("n1", "n2", "root"):
                cluster.restart(name)
            for member in members:
                api.write(f"proc/{job.id}/{member}/stdin", "go\n", append=True)
        assert job.wait() == 0
        for rank in 0, 1:
            *_, found, missing = cluster.read(f"proc/{job.id}/{rank}/stdout").splitlines()
            assert found == f"from {1 - rank}" and "rc=-1" in missing


def test_open_mpi_through_its_own_mpirun(cluster, programs):
    env = ON_LOOPBACK | {"MPIRUN": need_program("mpirun.openmpi"), "UEM_ROOT": str(cluster.root)}
    argv = EXAMPLES / "openmpi.sh", "name=a,b/num=2/cpus=2", programs / "open-allreduce"
    lines = sorted(finish(cluster.spawn(*argv, env=env)).stdout.splitlines())
    assert [line.split(" on ")[0] for line in lines] == [f"rank {it} of 4" for it in range(4)]
    assert sorted(line.split(" on ")[1] for line in lines) == ["a: sum 10"] * 2 + ["b: sum 10"] * 2
    cluster.await_idle()


def test_mpmd_members_with_their_own_commands_share_one_world(cluster, tmp_path):
    (tmp_path / "app.c").write_text(r"""
        #include <mpi.h>
        #include <stdio.h>
        int main(int argc, char **argv) {
            int *app, found, sum;
            MPI_Init(&argc, &argv);
            MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &app, &found);
            MPI_Allreduce(app, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("%s %d %d\n", argv[1], *app, sum);
            return MPI_Finalize();
        }""")
    subprocess.run([need_program("mpicc.mpich"), "-o", "app", "app.c"], cwd=tmp_path, check=True)
    job = cluster.start("mpi", "env UCX_NET_DEVICES=lo", f"dir {tmp_path}", on="num=3")
    cluster.write(f"proc/{job}/0/ctl", "exec ./app master\n")
    cluster.write(f"proc/{job}/ctl", "exec ./app worker\n")
    lines = [cluster.read(f"proc/{job}/{rank}/stdout") for rank in range(3)]
    assert (lines, cluster.wait(job)) == (["master 0 2\n", "worker 1 2\n", "worker 1 2\n"], 0)
