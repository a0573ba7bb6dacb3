"""Work that was cut short is named, also where the exit status is 0."""

from harness.cluster import Cluster
from harness.waiting import eventually


def test_wait_and_verdict_name_what_was_killed():
    with Cluster("name=a cpus=2", mount=False, settings={"kill_grace": "0.2s"}) as cluster:
        left = cluster.uem("submit", "sh", "-c", "sleep 1000 &").stdout.strip()
        script = "trap 'exit 0' TERM; echo ready; sleep 1000"
        killed = cluster.uem("submit", "sh", "-c", script).stdout.strip()
        eventually(lambda: cluster.read(f"proc/{killed}/log/stdout"))
        cluster.write(f"proc/{killed}/ctl", "kill\n")
        said = cluster.uem("wait", left, killed).stderr
        assert f"{left} done exit=0 killed what it left running" in said
        assert f"{killed} killed exit=0" in said
        verdict = cluster.uem("status", "--verdict", left)
        assert verdict.stdout == "success\n" and "left running" in verdict.stderr
