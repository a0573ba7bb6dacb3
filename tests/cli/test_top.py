"""`uem top`, in a real terminal."""

import asyncio
import re

import pytest
from textual.app import App

from harness.cluster import UEM, Cluster
from harness.needs import need_program
from harness.tmux import Tmux
from harness.waiting import eventually
from uemfs.cli.top.poller import ClusterPoller
from uemfs.cli.top.widgets import Pager
from uemfs.daemon.local.plan import ROOT

HOSTILE = "[red]x\x1b]2;owned\x07"
AS_TEXT = r"[red]x\x1b]2;owned\x07"


@pytest.fixture(scope="module")
def cluster():
    with Cluster("name=a cpus=2", mount=False) as cluster:
        yield cluster


@pytest.fixture
def api(cluster):
    with cluster.connect() as api:
        yield api
    cluster.clear()


@pytest.fixture
def top(cluster):
    need_program("tmux")
    with Tmux([UEM, "top", "-d", "0.2"], cluster.environment, columns=220) as terminal:
        yield terminal


def see(terminal, pattern):
    return eventually(terminal.screen, lambda screen: re.search(pattern, screen))


def test_watch_read_and_kill(cluster, api, top):
    see(top, r"Nodes: 1 up\. CPUs: 0 of 2 reserved[\s\S]*Queue: 0 waiting")
    script = 'printf "%s\\n\\377\\302\\233\\nold\\rnew\\n" "$0"; echo oops >&2; sleep 600'
    job = api.submit(["sh", "-c", script, HOSTILE], on="cpus=2", name=HOSTILE)
    later = api.submit(["sleep", "600"], name="later")
    cluster.await_info(f"proc/{job.id}", state="running")
    job.ctl("progress", "0.25")
    job.ctl("figure", "loss=0.5")
    see(top, rf"{job.id} +\w+ +{re.escape(AS_TEXT)} +running +a +2 +\d\.\d .* 25% .*\[loss=0.5\]")
    see(top, rf"Queue: 1 waiting[\s\S]*{later.id} .*later.*waiting for resources")

    top.press("Enter")
    see(top, rf"{job.id} stdout.*\n{re.escape(AS_TEXT)}\n\\xff\\x9b\nnew\n")
    top.press("e")
    see(top, "stderr.*\noops")
    top.press("i")
    see(top, "state=running")
    for answer in "ny":
        assert job.info()["state"] == "running"
        top.press("k")
        see(top, rf"Kill {job.id} \({re.escape(AS_TEXT)}")
        top.press(answer)
        eventually(top.screen, lambda screen: "y/n" not in screen)
    assert job.wait() == 143
    top.press("q")
    see(top, rf"{later.id} .*running.*\n{job.id} .*killed 143[\s\S]*Queue: 0 waiting")
    assert "owned" not in top.fact("pane_title")
    top.press("q")
    see(top, "status=0")


def test_a_long_queue_a_filter_and_a_restart(cluster, api, top):
    jobs = [api.submit(["true"], on="gpus=1", name=f"n{number}") for number in range(60)]
    assert " n59 " not in see(top, "Queue: 60 waiting[\\s\\S]* n0 ")
    top.press("Tab", "End")
    assert " n0 " not in see(top, " n59 ")
    top.press("/")
    see(top, "terms, such as")
    top.press("name~(", "Enter")
    see(top, "bad term")
    top.press("BSpace")
    see(top, r"\nname~\s")
    top.press("n1", "Enter")
    see(top, "Queue: 11 waiting")
    top.press("Escape")
    see(top, "Queue: 60 waiting")

    cluster.kill(ROOT)
    see(top, re.escape(cluster.socket(ROOT)))
    cluster.restart(ROOT)
    jobs[0].kill()
    eventually(top.screen, lambda it: "59 waiting" in it and cluster.socket(ROOT) not in it)


def test_a_job_that_vanishes_without_an_event_is_dropped(api):
    job = api.submit(["true"])
    job.wait()
    poller = ClusterPoller(api, f"id={job.id}")
    assert list(poller.poll())[-1].started == [job.id]
    job.release()
    assert poller.read_jobs([job.id], afresh=True).started == []


def test_without_a_terminal_it_prints_once(cluster, api):
    job = api.submit(["true"], on="gpus=7", name=HOSTILE)
    text = cluster.uem("top", "gpus=7").stdout
    assert re.search(rf"Queue: 1 waiting\n.*\n{job.id} +\w+ +{re.escape(AS_TEXT)} +gpus=7", text)
    assert "bad term" in cluster.uem("top", "name~(", status=1).stderr
    assert "at least 0.1s" in cluster.uem("top", "-d", "0", status=2).stderr
    assert "not a duration" in cluster.uem("top", "-d", "soon", status=2).stderr


@pytest.mark.parametrize(("at_end", "top_line"), [(False, 0), (True, 76)])
def test_a_file_that_comes_before_the_next_drawing_opens_at_its_own_place(at_end, top_line):
    async def open_two_files():
        pager = Pager()
        async with App().run_test(size=(80, 24)) as pilot:
            await pilot.app.mount(pager)
            pager.show("", at_end=True)
            pager.show("line\n" * 100, at_end)
            await pilot.pause()
            await pilot.pause()
            return pager.scroll_offset.y

    assert asyncio.run(open_two_files()) == top_line
