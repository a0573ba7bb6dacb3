import asyncio
import shutil
import tempfile

import pytest
import uvloop

from harness.ninep_tree import Served
from harness.ninep_wire import Wire

LOOPS = {"uvloop": uvloop.new_event_loop, "asyncio": asyncio.SelectorEventLoop}


@pytest.fixture
def served(request):
    directory = tempfile.mkdtemp(prefix="9p")  # a socket's path must be short
    served = Served(f"{directory}/socket", LOOPS[getattr(request, "param", "uvloop")]())
    yield served
    served.stop()
    shutil.rmtree(directory)


@pytest.fixture
def dial(served):
    wires = []

    def dial(*arguments, **options):
        wires.append(Wire(served.path, *arguments, **options))
        return wires[-1]

    yield dial
    for wire in wires:
        wire.socket.close()


@pytest.fixture
def wire(dial):
    return dial()
