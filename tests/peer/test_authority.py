import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.needs import need_program
from uemfs.cli.admin.cert import cert as uem_cert
from uemfs.peer.authority import Authority, holder
from uemfs.peer.tls import Credentials


@pytest.fixture
def cert(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        assert uem_cert(list(arguments)) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    run("init")
    return run


def states(cert):
    return {f"{r['role']}:{r['name']}": r["state"] for r in json.loads(cert("list", "--json"))}


@pytest.mark.parametrize(
    ("arguments", "covered"),
    [
        ("user alice", {"alice"}),
        ("admin alice", {"alice"}),
        ("admin alice --users *", {"alice", "bob"}),
        ("node n1", {"alice", "bob"}),
        ("node n1 --users bob", {"bob"}),
        ("registry head --users *,root", {"alice", "bob", "root"}),
    ],
)
def test_scopes(cert, arguments, covered):
    identity = Credentials(cert(*arguments.split()).strip()).identity
    assert set(filter(identity.covers, ["alice", "bob", "root"])) == covered


def test_a_user_cannot_be_given_other_users():
    with pytest.raises(OSError, match="nobody else"):
        holder("user", "alice", ["bob"])


def test_secrets_are_private_and_one_file_is_enough(cert, tmp_path):
    issued = Path(cert("node", "n1").strip())
    modes = [path.stat().st_mode & 0o777 for path in (issued, Path("certs/authority.pem"))]
    assert modes == [0o600, 0o600]
    assert "name=n1\nrole=node\n" in cert("show", str(issued.rename(tmp_path / "copy.pem")))


def test_nothing_is_overwritten_unasked(cert):
    cert("node", "n1")
    before = {path: path.read_bytes() for path in Path("certs").rglob("*.pem")}
    for again in ("init", "node n1", "node n2 --renew --out certs/authority.pem"):
        with pytest.raises(OSError, match=r"exists|an authority's"):
            cert(*again.split())
    assert {path: path.read_bytes() for path in Path("certs").rglob("*.pem")} == before
    cert("node", "n1", "--renew")
    assert len(json.loads(cert("list", "--json"))) == 2


@pytest.mark.parametrize("name", ["", "a b", "../x", "*", "a,b", "x" * 65, "\x1b[2J"])
@pytest.mark.parametrize("role", ["node", "user"])
def test_one_bad_name_issues_nothing(cert, role, name):
    with pytest.raises(OSError, match="cannot be a"):
        cert(role, "good", name)
    assert states(cert) == {}


def test_revoking_by_name_role_and_serial(cert):
    cert("user", "alice", "bob", "carol")
    cert("node", "alice")
    with pytest.raises(OSError, match="say node:alice or user:alice"):
        cert("revoke", "bob", "alice")
    with pytest.raises(FileNotFoundError, match="'dave'"):
        cert("revoke", "dave")
    assert set(states(cert).values()) == {"valid"}
    cert("revoke", "user:alice", "bob")
    cert("revoke", cert("list").splitlines()[-1].split()[0].upper())
    assert [name for name, state in states(cert).items() if state == "valid"] == ["node:alice"]
    with pytest.raises(PermissionError, match="revoked"):
        cert("show", "certs/user-carol.pem")


def test_revocations_at_once_are_all_kept(cert):
    cert("user", *(f"u{number}" for number in range(8)))
    authority = Authority(Path("certs"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda record: authority.revoke([record.serial]), authority.issued()))
    assert set(states(cert).values()) == {"revoked"}


def test_a_damaged_list_is_not_replaced_by_a_shorter_one(cert):
    cert("user", "alice")
    Path("certs/revoked.pem").write_text("torn")
    with pytest.raises(PermissionError, match="damaged"):
        cert("revoke", "alice")
    assert Path("certs/revoked.pem").read_text() == "torn"


def test_no_certificate_outlives_its_authority(cert):
    cert("init", "--dir", "short", "--days", "2")
    cert("user", "alice", "--dir", "short", "--days", "900")
    cert("user", "bob", "--dir", "short", "--days", "1")
    alice, bob = Authority(Path("short")).issued()
    assert round((alice.expires - bob.expires).total_seconds() / 86400) == 1


def test_a_missing_or_damaged_authority_is_named(cert):
    with pytest.raises(FileNotFoundError, match="uem cert init"):
        cert("list", "--dir", "elsewhere")
    Path("certs/authority.pem").write_text("torn")
    with pytest.raises(OSError, match=r"authority\.pem is damaged"):
        cert("user", "alice")


def test_openssl_agrees(cert):
    cert("node", "n1", "n2")
    cert("revoke", "n2")
    verify = [need_program("openssl"), "verify", "-x509_strict", "-purpose", "sslserver"]
    verify += ["-CAfile", "certs/authority.pem", "-crl_check", "-CRLfile", "certs/revoked.pem"]
    said = subprocess.run(
        [*verify, "certs/node-n1.pem", "certs/node-n2.pem"], capture_output=True, text=True
    )
    assert said.stdout == "certs/node-n1.pem: OK\n"
    assert "certificate revoked" in said.stderr
