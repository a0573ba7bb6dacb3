"""A server fetches a node's output ahead of a fast reader."""

import os
import random
from contextlib import closing

from uemfs.client.session import Session


def test_reads_are_exact_wherever_the_reader_goes_next(cluster, tmp_path):
    data, chance = os.urandom(6_000_000), random.Random(8)
    (tmp_path / "data").write_bytes(data)
    job = cluster.start(f"exec cat {tmp_path}/data")
    cluster.wait(job)
    with (
        closing(Session(cluster.socket())) as session,
        session.open(f"proc/{job}/stdout", os.O_RDONLY) as file,
    ):
        offset = 0
        for _ in range(60):
            count = chance.choice([1 << 20] * 4 + [1 << 19, 100])
            piece = file.read(offset, count)
            assert piece and data[offset : offset + count].startswith(piece)
            offset += len(piece)
            if offset == len(data) or chance.random() < 0.2:
                offset = chance.randrange(len(data))
