import re

import pytest

from uemfs.cli.admin.up_down import up
from uemfs.daemon import config
from uemfs.daemon.local.directory import ClusterDirectory
from uemfs.daemon.local.plan import plan
from uemfs.peer.tls import Credentials


def written(tmp_path, *arguments, **options):
    directory, daemons = ClusterDirectory(tmp_path), plan(*arguments, **options)
    directory.populate(daemons)
    return {name: config.load(directory.config(name), kind) for name, kind, _ in daemons}


def test_tags_reach_the_file_as_typed(tmp_path):
    tags = """Name=A cpus=16 mem=4G os=mos fast 'note=a "b" $c' counter:licence=2"""
    settings = ["lost_after=3s", "cpus=2", "policy.place=spread"]
    configs = written(tmp_path, 1, [tags, "name=n1"], counters=["seat=1"], settings=settings)
    assert list(configs) == ["root", "a", "n1", "n2"]
    a = configs["a"]
    assert (a.cpus, a.mem, a.counters) == (16, 4 << 30, {"seat": 1, "licence": 2})
    assert a.tags == {"os": "mos", "fast": "", "note": 'a "b" $c'}
    assert (configs["n1"].cpus, configs["root"].cpus) == (2, None)
    for each in configs.values():
        assert (each.lost_after_s, each.policy) == (3, {"place": "spread"})
        assert (each.listen, each.interfaces) == ("127.0.0.1:0", ("127.0.0.1",))
        assert Credentials(each.certificate).identity[:2] == (each.name, each.kind)


def test_nodes_are_dealt_to_racks(tmp_path):
    configs = written(tmp_path, 3, ["name=x rack=Rack2"], racks=2)
    assert {name: (each.level, *each.parent) for name, each in configs.items()} == {
        "root": (2,),
        "rack1": (1, "root"),
        "rack2": (1, "root"),
        "x": (0, "rack2"),
        "n1": (0, "rack1"),
        "n2": (0, "rack2"),
        "n3": (0, "rack1"),
    }
    assert configs["n2"].tags == {"rack": "rack2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--node", "name=a", "--node", "name=A"], "'a' is taken"),
        (["--node", "name=root"], "'root' is taken"),
        (["--node", "name=certs"], "'certs' is taken"),
        (["--node", "name=../x"], "cannot be a name"),
        (["--node", "name"], "needs a value"),
        (["--node", "os=a OS=b"], "'os' is given twice"),
        (["--node", "os='a"], "No closing quotation"),
        (["--node", "cpus=many"], "node n1: 'cpus': 'many' is not a whole number"),
        (["--node", "load=3"], "belongs to the system"),
        (["--node", "note=\udcff"], "not UTF-8"),
        (["--node", "rack=rack3", "--racks", "2"], "one of rack1, rack2"),
        (["--counter", "seat"], "needs a value"),
        (["--set", "lost_afer=1s"], "did you mean lost_after"),
        (["--set", "foo=1"], "as --node 'foo=1'); docs/reference/configuration.md lists the keys"),
        (["--set", "place=spread"], "did you mean policy.place?"),
        (["--set", "policy=spread"], "write policy.KEY=VALUE"),
        (["--set", "policy.lost_after=9s"], "leave out 'policy.'"),
        (["--node", "lost_after=9s"], "give it as --set lost_after=VALUE"),
        (["--set", "lost_after"], "not KEY=VALUE"),
        (["--set", "interfaces=eth0"], "cannot change interfaces"),
        (["--nodes", "9" * 30], "512 daemons at most"),
        (["--node", "name=" + "x" * 63], "shorter --dir"),
    ],
)
def test_bad_options_are_refused_before_anything_is_made(tmp_path_factory, arguments, message):
    path = tmp_path_factory.mktemp("up") / "a-cluster-with-a-long-name"
    with pytest.raises(OSError, match=re.escape(message)):
        up([*arguments, "--dir", str(path)])
    assert not path.exists()


def test_files_that_are_not_ours_are_left_alone(tmp_path_factory):
    path = tmp_path_factory.mktemp("up")
    (path / "n1").mkdir()
    with pytest.raises(FileExistsError, match="not from `uem up`"):
        up(["--dir", str(path)])
    assert list(path.rglob("*")) == [path / "n1"]
