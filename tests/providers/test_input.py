"""Host lists, Slurm's listings, the configuration, the words of `uem up`, and the ledger."""

import io
import math
import time
from pathlib import Path

import pytest

from uemfs.cli.admin.up_down import up
from uemfs.daemon import config
from uemfs.daemon.local import providing
from uemfs.daemon.provided.bootstrap import dismiss, read_bundle
from uemfs.model.query import parse
from uemfs.model.record import Facts
from uemfs.model.resources import Want
from uemfs.node.grants.resources import NodeResources
from uemfs.peer.own_record import OwnRecord
from uemfs.registry.providers import slurm, store
from uemfs.registry.providers.hostlist import expand
from uemfs.registry.providers.hosts import node_name
from uemfs.registry.providers.interface import Declined, Need
from uemfs.registry.providers.loading import load
from uemfs.registry.providers.slurm_site import parse_time

SINFO = """\
batch*|2-00:00:00|c1|64|257000|(null)|skylake,ib
batch*|2-00:00:00|c2|64|257000|(null)|os_mos,ib
batch*|2-00:00:00|g1|32|128000|gpu:a100:4(S:0-1),mps:400|rack7,12
debug|30:00|c1|64|257000|(null)|skylake,ib
"""


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[08-10]", "n08 n09 n10"),
        ("n[9-10, 15],login", "n9 n10 n15 login"),
        ("r[1-2]n[1-2].ib", "r1n1.ib r1n2.ib r2n1.ib r2n2.ib"),
        (" a, b\r\nc\tA,", "a b c"),
        ("me@10.0.0.[1-2] fe80::1", "me@10.0.0.1 me@10.0.0.2 fe80::1"),
    ],
)
def test_host_lists(text, hosts):
    assert expand(text) == hosts.split()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("n[1-3", "do not pair"),
        ("n[3-1]", "smaller number first"),
        ("n[a-c]", "not numbers"),
        ("n[1-999999999999]", "1024 hosts at most"),
        ("r[1-99]n[1-99]", "1024 hosts at most"),
        ("-oProxyCommand=x", "cannot be a host"),
        ("a;b", "cannot be a host"),
        ("a:2222", "a port belongs"),
        (" , ", "no host"),
    ],
)
def test_bad_host_lists(text, words):
    with pytest.raises(ValueError, match=words):
        expand(text)


def test_nodes_are_named_after_their_hosts():
    assert list(map(node_name, ["me@N1.lab.org", "10.0.0.7"])) == ["n1", "10-0-0-7"]


def offer(monkeypatch, terms, jobs=1, **table):
    monkeypatch.setattr(slurm, "run", lambda *_: SINFO)
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    provider, query = load("slurm", table, Path("/")), parse(tuple(terms.split("/")))
    provider.survey()
    return provider.offer(Need(query, query.time_s or math.inf, query.num, jobs, set()))


@pytest.mark.parametrize(
    ("terms", "keys", "options", "minutes", "tags"),
    [
        ("os=mos", {}, "--cpus-per-task=1 --constraint=os_mos", 60, {"os": "mos"}),
        ("rack=7/time=3h", {}, "--cpus-per-task=1 --constraint=rack7", 181, {"rack": "7"}),
        ("gpus=2", {"jobs": 9}, "--cpus-per-task=2 --gres=gpu:4", 60, {}),
        ("ib/cpus=8", {"jobs": 100}, "--cpus-per-task=64 --constraint=ib", 60, {"ib": ""}),
        ("cpus=all/x86", {"options": "-pdebug"}, "--exclusive", 30, {}),
        ("cpus=all", {"cpus": 8, "time": "2h"}, "--cpus-per-task=8", 120, {}),
        ("host=c2", {}, "--cpus-per-task=1 --exclude=c1,g1", 60, {}),
        ("host!=c2", {"options": "-x g[1-2]"}, "--cpus-per-task=1 --exclude=g1,g2,c2", 60, {}),
        ("gpus=1", {"options": "--gres tmp:9"}, "--cpus-per-task=1 --gres=tmp:9,gpu:1", 60, {}),
        ("gpus=1", {"options": "--gres=gpu:a:1"}, "--cpus-per-task=1 --gres=gpu:a:1", 60, {}),
        ("cpus=1", {"options": "--exclusive"}, "--exclusive", 60, {}),
        ("ib", {"constraint": "a|b"}, "--cpus-per-task=1 --constraint=(a|b)&ib", 60, {"ib": ""}),
    ],
)
def test_terms_as_options_of_sbatch(monkeypatch, terms, keys, options, minutes, tags):
    monkeypatch.setattr("os.uname", lambda: type("System", (), {"machine": "x86_64"}))
    found = offer(monkeypatch, terms, **keys)
    assert (" ".join(found.options), found.time_s / 60, found.tags) == (options, minutes, tags)


def test_a_partition_that_slurm_lacks(monkeypatch):
    with pytest.raises(OSError, match="partition long; set `partition` to one of: batch, debug"):
        offer(monkeypatch, "ib", options="-p long")


def test_slurms_times():
    texts = "0:59", "1:00", "59:59", "1:00:00", "2-03:00:05", "UNLIMITED", "infinite"
    assert list(map(parse_time, texts)) == [59, 60, 3599, 3600, 183605, math.inf, math.inf]


def test_a_feature_that_is_a_bare_number_is_no_tags_value(monkeypatch):
    with pytest.raises(Declined, match="lwkcpus=12"):
        offer(monkeypatch, "lwkcpus=12")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[providers.slurm]\ntime = "1h"\nidel = "5m"', r":4: .*did you mean idle\?"),
        ("[providers.slurm]\ntime = 30", ":3: .*ambiguous"),
        ('[providers.slurm]\noptions = "-t 5"', ":3: .*set `time`"),
        ("[providers.slurm]\nnodes = 2\nkeep = 3", ":4: .*only 2"),
        ("[providers.slurm]\nmem = 64", ":3: .*give a unit"),
        ('[providers.slurm]\ntags = "cpus=4"', ":3: .*belongs to the system"),
        ("[providers.cloud]\nnodes = 2", ":2: .*set `kind` to one of command"),
        ('[providers.command]\nstart = "x"', ":2: .*needs a `stop`"),
        ('[providers.ssh]\nhost = "a"', r":3: .*did you mean hosts\?"),
        ('[providers.ssh]\nhosts = ["a.x", "a.y"]', ":3: .*both be the node a"),
        ('[providers]\nkind = "slurm"', ":3: .*expected a table"),
        ('parent = "top"\n[providers.slurm]', ":3: .*at the top"),
    ],
)
def test_a_bad_provider_is_named_with_its_line(tmp_path, text, words):
    (tmp_path / "r.toml").write_text(f'certificate = "r.pem"\n{text}\n')
    with pytest.raises(OSError, match=words):
        config.load(tmp_path / "r.toml", "registry")


def test_words_after_slurm_and_ssh(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    keys = {"time": "2h", "options": ["-A", "me", "--exclusive"], "nodes": "8"}
    line = "time=2h -A me --exclusive nodes=8"
    for words in [line], line.split():
        assert providing.for_slurm(words) == {"slurm": keys}
    assert providing.for_ssh(["a", "b[1-2]", "-o", "user=me", "cpus=4"]) == {
        "ssh": {"hosts": "a b[1-2]", "keep": 3, "cpus": "4", "options": ["-o", "user=me"]}
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--slurm bash", "must follow the word --"),
        ("--slurm -p debug ./script", "must follow the word --"),
        ("--slurm --nodes 4", "set `nodes`"),
        ("--slurm --mem=4G", "set `mem`"),
        ("--slurm -p --exclusive", "-p needs a value"),
        ("--slurm tme=1h --no-mount", r"did you mean time\?"),
        ("--ssh", "names no host"),
        ("--ssh n[1-", "do not pair"),
        ("--set providers.slurm=1", "like providers.slurm.idle"),
        ("--providers /dev/null", "must hold tables"),
    ],
)
def test_uem_up_refuses_before_it_writes(monkeypatch, tmp_path, arguments, words):
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.raises(OSError, match=words):
        up(["--dir", str(tmp_path / "c"), *arguments.split()])
    assert list(tmp_path.iterdir()) == []


def test_a_node_itself_refuses_a_job_that_would_outlast_it():
    profile = OwnRecord("n", Facts(users=("me",), ends=time.monotonic() + 1800), lambda patch: None)
    profile.show({"state": "up"})
    node = NodeResources(profile, {"cpus": 1}, lambda: None, may_lend=lambda want: False)
    wants = (Want("r.1", "me", {"cpus": 1}, time_s=it) for it in (3600, 60, math.inf))
    assert list(map(node.obstacle, wants)) == ["ending before its limit", "", ""]


def test_the_ledger_of_format_1_is_read_a_newer_refused_and_a_damaged_kept(tmp_path):
    path = tmp_path / "allocations.json"
    path.write_text(
        '{"format": 1, "last": 3, "entries": [{"provider": "slurm", "joined": ["slurm-3"],'
        ' "allocation": {"name": "slurm-3", "label": "uemfs-1a-slurm-3", "nodes": ["slurm-3"],'
        ' "offer": {"amounts": {"cpus": 2}, "time_s": 1800}, "handle": "77"}}]}'
    )
    [entry] = store.read(tmp_path).entries
    assert (entry.allocation.handle, entry.allocation.offer.time_s) == ("77", 1800)
    path.write_text('{"format": 2, "entries": 0}')
    with pytest.raises(OSError, match="newer uemfs"):
        store.read(tmp_path)
    path.write_text('{"format": 1, "entr')
    assert store.read(tmp_path).entries == []
    assert (tmp_path / "allocations.damaged").read_text() == '{"format": 1, "entr'


def test_a_provided_node_refuses_other_input_and_other_directories(tmp_path):
    for data, words in (b"", "no join bundle"), (b'{"format": 9}', "format 9"):
        with pytest.raises(OSError, match=words):
            read_bundle(io.BytesIO(data))
    with pytest.raises(OSError, match="not what --detach printed"):
        dismiss(tmp_path)
    assert tmp_path.exists()
