import asyncio
import inspect
import os
import tempfile
from pathlib import Path

import pytest
import uvloop

from tests.node.members import Node

PATIENCE_S = 60


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        yield loop


@pytest.fixture(scope="module")
def node(loop, tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("members"))
    yield loop.run(node.__aenter__())
    loop.run(node.__aexit__())


@pytest.fixture
def public():
    """A directory that every user can write in."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o1777)
        yield Path(name)


def pytest_pyfunc_call(pyfuncitem):
    """Run a coroutine test on its module's loop."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    run = pyfuncitem.funcargs["loop"].run if "loop" in pyfuncitem.funcargs else uvloop.run
    run(asyncio.wait_for(test(**arguments), PATIENCE_S))
    return True
