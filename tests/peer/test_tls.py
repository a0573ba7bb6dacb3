import errno
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from uemfs.peer import tls
from uemfs.peer.authority import Authority, holder
from uemfs.peer.identity import Identity
from uemfs.peer.tls import Credentials


@pytest.fixture
def authority(tmp_path):
    return Authority.create(tmp_path / "certs")


def credentials(authority, role, name, users=None):
    return Credentials(authority.issue(holder(role, name, users)))


def shake_hands(client_context, server_context):
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up)
    server = server_context.wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client, server


def revoke(authority, name):
    authority.revoke(r.serial for r in authority.issued() if r.identity.name == name)


@pytest.fixture
def connected(authority):
    """A node, and its end of a connection from alice."""
    node, alice = credentials(authority, "node", "n1"), credentials(authority, "user", "alice")
    return node, shake_hands(alice.client_context(), node.server_context())[1]


def test_each_end_learns_who_the_other_is(authority):
    node = credentials(authority, "node", "N1")
    admin = credentials(authority, "admin", "Zoë", ["*", "a.b@c"])
    client, server = shake_hands(admin.client_context(), node.server_context())
    assert client.version() == "TLSv1.3"
    assert admin.identify(client) == node.identity == Identity("n1", "node", ("*",))
    assert node.identify(server) == Identity("Zoë", "admin", ("Zoë", "*", "a.b@c"))
    assert node.cluster == admin.cluster == authority.cluster


def test_a_client_without_a_certificate_is_refused(authority):
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(ssl.SSLError, match="DID_NOT_RETURN_A_CERTIFICATE"):
        shake_hands(anonymous, credentials(authority, "node", "n1").server_context())


def test_older_tls_is_refused(authority):
    old = credentials(authority, "user", "alice").client_context()
    old.minimum_version = old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="UNSUPPORTED_PROTOCOL"):
        shake_hands(old, credentials(authority, "node", "n1").server_context())


def test_another_cluster_is_refused_at_either_end(authority, tmp_path):
    ours = credentials(authority, "node", "n1")
    theirs = credentials(Authority.create(tmp_path / "other"), "node", "n1")
    assert ours.cluster != theirs.cluster
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(ours.client_context(), theirs.server_context())
    trusting = theirs.client_context()
    trusting.verify_mode = ssl.CERT_NONE
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(trusting, ours.server_context())


@pytest.mark.parametrize("role", ["user", "admin"])
def test_a_person_cannot_pose_as_a_server(authority, role):
    person = credentials(authority, role, "alice")
    with pytest.raises(PermissionError, match="uem cert node"):
        person.server_context()
    posing = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    posing.load_cert_chain(person.path)
    with pytest.raises(ssl.SSLCertVerificationError, match="purpose"):
        shake_hands(credentials(authority, "user", "bob").client_context(), posing)


def test_a_live_connection_notices_a_revocation(authority, connected):
    node, connection = connected
    credentials(authority, "user", "bob")
    revoke(authority, "bob")
    assert node.identify(connection).name == "alice"
    revoke(authority, "alice")
    with pytest.raises(PermissionError, match="user alice has been revoked"):
        node.identify(connection)


def test_an_old_or_deleted_list_lets_nobody_back_in(authority, connected):
    node, connection = connected
    authority.revoke([])
    old = authority.revocations.read_bytes()
    revoke(authority, "alice")
    for change in (
        int,
        lambda: authority.revocations.write_bytes(old),
        authority.revocations.unlink,
    ):
        change()
        with pytest.raises(PermissionError, match="revoked"):
            node.identify(connection)


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_list_refuses_all_until_it_is_mended(authority, connected, kept):
    node, connection = connected
    authority.revoke([])
    good = authority.revocations.read_bytes()
    authority.revocations.write_bytes(good[:kept])
    for _ in range(2):
        with pytest.raises(PermissionError, match=r"revoked\.pem is damaged"):
            node.identify(connection)
    authority.revocations.write_bytes(good)
    assert node.identify(connection).name == "alice"


def test_a_list_from_another_authority_is_not_believed(authority, connected, tmp_path):
    node, connection = connected
    other = Authority.create(tmp_path / "other")
    other.revoke([])
    shutil.copy(other.revocations, authority.revocations)
    with pytest.raises(PermissionError, match="not signed by this cluster's authority"):
        node.identify(connection)


def test_a_live_connection_notices_an_expiry(connected, monkeypatch):
    node, connection = connected
    later = time.time() + 366 * 86400
    monkeypatch.setattr(tls.time, "time", lambda: later)
    with pytest.raises(PermissionError, match="alice expired on"):
        node.identify(connection)


def test_an_expired_file_says_so(authority):
    with pytest.raises(PermissionError, match=r"user-alice\.pem.*has expired"):
        Credentials(authority.issue(holder("user", "alice"), days=-1))


def test_a_missing_file_names_itself(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.pem.*uem cert"):
        Credentials(tmp_path / "none.pem")


@pytest.mark.parametrize("fault", ["empty", "binary", "cut", "authority", "no key", "wrong key"])
def test_a_wrong_file_says_what_is_wanted(authority, fault):
    path = authority.issue(holder("user", "alice"))
    good, other = path.read_bytes(), authority.issue(holder("user", "bob")).read_bytes()
    start = good.index(b"-----BEGIN CERT")
    contents = {
        "empty": b"",
        "binary": bytes(range(256)),
        "cut": good[:-100],
        "authority": authority.path.read_bytes(),
        "no key": good[start:],
        "wrong key": other[:start] + good[start:],
    }
    path.write_bytes(contents[fault])
    with pytest.raises(OSError, match="does not hold a key") as caught:
        Credentials(path)
    assert caught.value.errno == errno.EINVAL


def test_a_key_that_all_can_read_is_refused(authority):
    path = authority.issue(holder("user", "alice"))
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="chmod 600"):
        Credentials(path)


def test_a_file_saved_on_windows_works(authority):
    path = authority.issue(holder("user", "alice"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Credentials(path).identity.name == "alice"


def test_a_newer_format_is_refused(authority, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tls, "FORMAT", 2)
        path = authority.issue(holder("user", "alice"))
    with pytest.raises(PermissionError, match="upgrade"):
        Credentials(path)


def test_the_slow_library_is_not_needed_to_connect(authority):
    path = authority.issue(holder("user", "alice"))
    code = "import sys, uemfs.peer.tls as t; t.Credentials(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert "ssl" in modules and "cryptography" not in modules
