"""An install that Python finds only through PYTHONPATH, as environment modules make them."""

import os
import site
import subprocess
import sys

import pytest

from harness.needs import need_root
from tests.pythons import session
from uemfs.node.running.python import provide_python


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python with no libraries."""
    home = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    return home / "bin/python"


PATHS = [str(session.TOP), *site.getsitepackages()]


@pytest.mark.timeout(session.TIMEOUT_S + 30)
def test_every_helper_finds_the_install(needs_qemu, bare):
    names = "Executor", "push astray", "export by the mount", "stage", "boot", "%{python}"
    steps = {name: session.STEPS[name] for name in names}
    session.check([bare, "-m", "uemfs"], bare, {"PYTHONPATH": os.pathsep.join(PATHS)}, steps)


def test_a_providers_node_needs_no_environment(bare, tmp_path):
    """Nor the directory from which a relative PYTHONPATH was meant."""
    relative = os.pathsep.join(os.path.relpath(it, tmp_path) for it in PATHS)
    code = "from uemfs.interpreter import command; print(*command('uemfs'), sep='\\n')"
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": relative}, "text": True}
    command = subprocess.check_output([bare, "-c", code], **options).splitlines()
    assert b"--provided" in subprocess.check_output([*command, "node", "-h"], cwd="/", env={})


def test_a_plain_install_keeps_its_own_interpreter(tmp_path):
    code = (
        "import pathlib, sys; from uemfs.node.running.python import provide_python;"
        "assert provide_python(pathlib.Path('socket')) == sys.executable"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env={}, check=True)
    assert not os.listdir(tmp_path)


def test_other_users_can_reach_the_interpreter_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend("/")
    umask = os.umask(0o077)
    try:
        provide_python(tmp_path / "socket")
    finally:
        os.umask(umask)
    made = [it for it in tmp_path.rglob("*") if not it.is_symlink()]
    assert {it.stat().st_mode & 0o777 for it in made} == {0o755, 0o644}


def test_a_directory_that_another_user_has_made_is_refused(tmp_path, monkeypatch):
    need_root()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "socket.python").mkdir()
    os.chown(tmp_path / "socket.python", 1, 1)
    with pytest.raises(OSError, match="not a directory of this daemon's user"):
        provide_python(tmp_path / "socket")
