"""Members with a command, directory and variables of their own."""

import errno

import pytest

SHOW = "sh echo {} $A $B $PWD"


def tell(cluster, part, *lines):
    cluster.write(f"proc/{part}/ctl", "".join(f"{line}\n" for line in lines))


def outputs(cluster, job, count):
    assert cluster.wait(job) == 0
    return [cluster.read(f"proc/{job}/{rank}/stdout") for rank in range(count)]


def test_the_groups_command_is_for_those_without_their_own(cluster):
    job = cluster.start("env A=group B=group", "dir /usr", on="num=3")
    tell(cluster, f"{job}/1", "env A=own", "dir /etc", SHOW.format("own"))
    tell(cluster, f"{job}/2", "env B=%{rank}")
    assert cluster.info(f"proc/{job}")["reason"].endswith("1 of 3 members have one")
    tell(cluster, job, SHOW.format("group"))
    expected = ["group group group /usr\n", "own own group /etc\n", "group group 2 /usr\n"]
    assert outputs(cluster, job, 3) == expected
    info = cluster.info(f"proc/{job}/1")
    assert (info["dir"], "echo own" in info["command"]) == ("/etc", True)


@pytest.mark.parametrize("directory", ["wait", "queue"])
def test_the_last_members_command_starts_the_group(cluster, directory):
    job = cluster.start("procs 2", on="num=2/cpus=2", directory=directory)
    for rank in 3, 0, 2, 1:
        assert cluster.info(f"proc/{job}")["state"] == "new"
        tell(cluster, f"{job}/{rank}", f"exec echo {rank * 11}")
    assert outputs(cluster, job, 4) == ["0\n", "11\n", "22\n", "33\n"]


def test_refusals(cluster):
    job = cluster.start(on="num=2/cpus=2")
    tell(cluster, f"{job}/0", "exec true")
    for part, line, number in (
        (f"{job}/0", "exec false", errno.EBUSY),
        (f"{job}/0", "env A=late", errno.EBUSY),
        (f"{job}/1", "retry 1", errno.EINVAL),
        (job, "procs 2", errno.EINVAL),
        (job, "boot image", errno.EINVAL),
        (f"{job}/1", "exec /no/such/program", errno.ENOENT),
        (f"{job}/1", "dir /", errno.EBUSY),
    ):
        with pytest.raises(OSError) as caught:
            tell(cluster, part, line)
        assert caught.value.errno == number, line
