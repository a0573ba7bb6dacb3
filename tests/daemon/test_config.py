import errno
import re
import socket
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uemfs.config.table import BadSetting
from uemfs.daemon import config
from uemfs.daemon.settings import READERS, TABLES

SAMPLE = """\
format = 1
name = "n7"
state = "state"
socket = "../n7.socket"
certificate = "n7.pem"
parent = ["rack1", "10.0.0.1:7565"]
cpus = 16
mem = "4G"
lost_after = "1m30s"

[tags]
os = "mos"
lwkcpus = 12
fast = true
nets = ["ib", "eth"]

[counters]
licence = 2

[policy]
place = "spread"

[queues.long]
priority = 3
"""


@pytest.fixture
def load(tmp_path):
    def load(text, kind="node"):
        path = tmp_path / "n.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(path, kind)

    return load


def test_a_full_file(load, tmp_path):
    loaded = load(SAMPLE)
    assert (loaded.name, loaded.cpus, loaded.mem, loaded.lost_after_s) == ("n7", 16, 4 << 30, 90)
    assert (loaded.state, loaded.socket) == (tmp_path / "state", tmp_path.parent / "n7.socket")
    assert (loaded.listen, loaded.zeroconf) == ("0.0.0.0:7564", True)
    assert loaded.parent == ("rack1", "10.0.0.1:7565")
    assert loaded.tags == {"os": "mos", "lwkcpus": "12", "fast": "", "nets": "ib,eth"}
    assert loaded.counters == {"licence": 2}
    assert (loaded.policy, loaded.queues) == ({"place": "spread"}, {"long": {"priority": 3}})


def test_an_empty_file_is_a_lone_node(load, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Head.example.org")
    loaded = load("")
    assert (loaded.name, loaded.level, loaded.listen, loaded.zeroconf) == ("head", 0, None, False)


def test_a_node_and_a_registry_share_a_host_by_default(load):
    node, registry = (load('certificate = "c.pem"', kind) for kind in ("node", "registry"))
    for field in ("name", "state", "socket", "listen", "level"):
        assert getattr(node, field) != getattr(registry, field)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \n\n\t"),
        lambda text: re.sub(r"(?m)^[\w.\[]+", lambda key: key[0].upper(), text),
        lambda text: text.replace('"4G"', '"4096 MiB"').replace("16", '"16"'),
        lambda text: text.replace('["rack1", "10.0.0.1:7565"]', '"rack1, 10.0.0.1"'),
        lambda text: text.replace("1m30s", "1 minute 30 seconds"),
        lambda text: text.replace("1m30s", "1M30S"),
        lambda text: text.replace('"1m30s"', "00:01:30"),
        lambda text: text.replace("cpus = 16", 'cpus = 16.0\nzeroconf = "True"'),
    ],
)
def test_the_same_file_saved_another_way(load, resave):
    assert load(resave(SAMPLE)) == load(SAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('# nmae = "x"\n\nnmae = "x"', ":3: unknown key 'nmae'; did you mean name?"),
        ('lost-after = "1s"', ":1: unknown key 'lost-after'; did you mean lost_after?"),
        ('os = "mos"', ":1: unknown key 'os'; a tag belongs under [tags]"),
        ('name = "tag"\n[tag]\nos = 1', ":2: unknown key 'tag'; did you mean tags?"),
        ("\r\nname = 7", ":2: 'name': expected text in quotes, found a whole number"),
        ("cpus = true", ":1: 'cpus': expected a whole number, found true or false"),
        ("cpus = 0", "at least 1"),
        ('cpus = "4G"', "65536 at most"),
        ('mem = "lots"', "not a size"),
        ("lost_after = 120", "'120' is ambiguous"),
        ('name = "a"\nNAME = "b"', ":2: 'NAME': it is set twice"),
        ('name = "a.1"', "looks like a job id"),
        ("cpus = 1\n[tags]\nx = 1\ncpus = 2", ":4: 'tags.cpus': this is a setting"),
        ("[tags]\nload = 2", ":2: 'tags.load': the key 'load' belongs to"),
        ("[counters]\nspool_quota = 4", ":2: 'counters.spool_quota': this is a setting"),
        ('[policy]\nparent = "head"', ":2: 'policy.parent': this is a setting"),
        ("[counters]\nx = 1\n[tags]\nx = 2", ":4: 'tags.x': it is both a tag and a counter"),
        ('place = "spread"', "it belongs under [policy]"),
        ('[node]\nname = "a"', ":1: unknown key 'node'; settings stand above the first table"),
        ("port = 1", "did you mean listen?"),
        ("mem = 128000", 'that is 128000 bytes; give a unit, as in "128000M"'),
        ("mem = 16.0", 'that is 16 bytes; give a unit, as in "16M"'),
        ("mem = 15.5", 'give a unit, as in "15.5G"'),
        ("stage_cache = 1.5", 'give a unit, as in "1.5G"'),
        ('retention = "1M"', ":1: 'retention': '1M' is ambiguous (minutes or months)"),
        ('retention = "36 M"', "write 36min or 1080d"),
        ('[queues.a]\n\nTime = "1M"', ":3: 'queues.a.time': '1M' is ambiguous"),
        ('[policy]\n\nplace = "best"', ":3: 'policy.place': no policy is named 'best'"),
        ("tags.x = " + "[" * 5000 + "]" * 5000, "32 deep at most"),
        ("tags.x = " + "[" * 40 + "]" * 40, "32 deep at most"),
        ("a" + ".a" * 100_000 + " = 1", "32 deep at most"),
        ("retention = 0", "zero would mean at once"),
        ('lost_after = "0s"', "zero would mean at once"),
        ('state = "$HOME/uem"', "write the path out"),
        ("listen = 7564", "7564 is not HOST:PORT"),
        ("[tags]\nos = 1\nOS = 2", ":3: 'tags.OS': it is set twice"),
        ('[tags]\nos = 1\nlost_after = "5s"', ":3: 'tags.lost_after': this is a setting"),
        ("\ncounters = { a = 1, b = -1 }", ":2: 'counters.b'"),
        ('tags = "x"', "expected a table"),
        ("[queues]\nlong = 1", ":2: 'queues.long': expected a table"),
        ("level = 2", "for a registry only"),
        ("future = 1\nformat = 2", ":2: 'format': this uemfs reads format 1, not 2"),
        ('listen = "0.0.0.0:1"', ":1: 'listen': it needs a `certificate`"),
        ('listen = "0.0.0.0:70000"', "not HOST:PORT"),
        ('parent = "tcp://head:1"', "not HOST:PORT"),
        (
            'certificate = "c"\nzeroconf = false\nparent = "head"',
            ":3: 'parent': only Zeroconf can find",
        ),
        (f'socket = "/{"x" * 107}"', "longer than the 107 bytes"),
        ("name = n1", ":1: 'name = n1' is not TOML (Invalid value); write it like name = "),
        ("[tags]\nfast", ":2: 'fast' is not TOML"),
        (
            "cpus = 1\ncpus = 2\n",
            ":2: 'cpus = 2' is not TOML (Cannot overwrite a value); give each",
        ),
        ("name = \u201cn1\u201d", r"'\u201c' is no plain quote or space"),
        ("cpus =\xa04", r"'\xa0' is no plain quote or space"),
        (b'\n# caf\xe9\nname = "x"', ":2: this is not UTF-8"),
        ('name = "x"'.encode("utf-16"), "save the file as UTF-8"),
    ],
    ids=lambda case: repr(case)[:40],
)
def test_faults_are_named(load, text, message):
    with pytest.raises(OSError, match=re.escape(message)) as caught:
        load(text)
    assert caught.value.errno == errno.EINVAL
    assert "n.toml" in caught.value.strerror


def test_a_tag_is_as_it_was_written(load):
    loaded = load("[tags]\ncuda = 12.10\npeak = 1e3\nrev = +1.10\nmodels = [3.10, 3.9]")
    assert loaded.tags == {"cuda": "12.10", "peak": "1000.0", "rev": "1.10", "models": "3.10,3.9"}


def test_a_limit_of_more_months_than_a_job_could_run_is_minutes(load):
    assert load('[queues.a]\ntime = "10M"').policy_settings.queues["a"].time == 600


def test_a_missing_or_endless_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.toml"):
        config.load(tmp_path / "none.toml", "node")
    with pytest.raises(OSError, match="characters"):
        config.load("/dev/zero", "node")


VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text() | st.dates(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.sampled_from([*READERS, *TABLES]), VALUES)
def test_any_value_is_taken_or_its_key_is_named(key, value):
    try:
        loaded = config.from_table({key: value}, Path("/n.toml"), "node")
    except BadSetting as error:
        assert error.keys[0] == key
    else:
        assert loaded.kind == "node"
