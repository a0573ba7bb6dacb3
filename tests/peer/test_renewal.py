"""`uem cert --renew`, for holders and for the authority."""

import shutil
import ssl
import time
from pathlib import Path

import pytest

from tests.peer.test_authority import cert as cert
from tests.peer.test_tls import shake_hands
from uemfs.cli.admin.cert import cert as uem_cert
from uemfs.peer.authority import Authority, holder
from uemfs.peer.tls import Credentials


def users(path):
    return Credentials(path.strip()).identity.users


@pytest.mark.parametrize("file", ["in place", "moved away", "elsewhere"])
@pytest.mark.parametrize(
    ("role", "scope", "kept"),
    [
        ("node", "alice", ("alice",)),
        ("registry", "*,root", ("*", "root")),
        ("admin", "bob,carol", ("pc7", "bob", "carol")),
    ],
)
def test_a_renewal_keeps_the_scope(cert, role, scope, kept, file):
    out = ["--out", "pc7.pem"] if file == "elsewhere" else []
    cert(role, "pc7", "--users", "earlier", "--out", "earlier.pem")
    path = cert(role, "pc7", "--users", scope, *out).strip()
    if file == "moved away":
        Path(path).unlink()
    assert users(cert(role, "pc7", "--renew", *out)) == kept


def test_each_of_several_keeps_its_own_scope_unless_another_is_given(cert):
    cert("node", "pc7", "--users", "alice")
    cert("node", "n1")
    assert list(map(users, cert("node", "PC7", "n1", "--renew").split())) == [("alice",), ("*",)]
    assert users(cert("node", "pc7", "--renew", "--users", "bob")) == ("bob",)


def test_a_renewed_authority_is_still_the_same_cluster(cert, capsys):
    cert("init", "--dir", "short", "--days", "10")
    uem_cert(["node", "n1", "n2", "--dir", "short"])
    assert "uem cert init --renew" in capsys.readouterr().err
    n1, n2 = Credentials("short/node-n1.pem"), Credentials("short/node-n2.pem")
    assert "its authority ends too" in n1.warning()
    context = n1.server_context()

    cert("init", "--dir", "short", "--renew")
    cert("node", "n1", "--dir", "short", "--renew")
    assert n1.reload() and not n1.warning() and n1.cluster == n2.cluster
    client, server = shake_hands(n2.client_context(), context)
    assert (n2.identify(client).name, n1.identify(server).name) == ("n1", "n2")
    assert ssl.cert_time_to_seconds(client.getpeercert()["notAfter"]) == n1.expires > n2.expires


def test_a_file_that_is_no_renewal_is_not_taken_up(cert):
    own, other = cert("node", "n1", "n2").split()
    n1 = Credentials(own)
    shutil.copy(other, own)
    with pytest.raises(OSError, match="another holder"):
        n1.reload()
    assert not n1.reload() and n1.identity.name == "n1"


def test_a_handshake_does_not_let_an_expired_certificate_in(cert):
    path = Authority(Path("certs")).issue(holder("user", "alice"), days=-1)
    node = Credentials(cert("node", "n1").strip())
    alice = Credentials(path, may_be_expired=True)
    _, server = shake_hands(alice.client_context(), node.server_context())
    with pytest.raises(PermissionError, match="alice expired on"):
        node.identify(server)


@pytest.mark.parametrize(
    ("hours", "fault"), [(-30, "is not valid until"), (24 * 11, "its authority ends too")]
)
def test_nobody_is_let_in_outside_the_dates_of_the_authority(cert, monkeypatch, hours, fault):
    cert("init", "--dir", "short", "--days", "10")
    n1, n2 = map(Credentials, cert("node", "n1", "n2", "--dir", "short").split())
    client, server = shake_hands(n2.client_context(), n1.server_context())
    moment = time.time() + 3600 * hours
    monkeypatch.setattr(time, "time", lambda: moment)
    for credentials, end in (n2, client), (n1, server):
        with pytest.raises(PermissionError, match=fault):
            credentials.identify(end, is_extended=lambda serial: True)
