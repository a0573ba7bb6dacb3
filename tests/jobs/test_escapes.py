"""`%{{size}}` is the text `%{size}`, wherever that would be filled in."""

import itertools

from uemfs.model.placeholders import escaped, filled

GIVEN = "%{{size}}:%{{{rank}}}:%%{size}:%{{name}}:%{{mac}}"
WANTED = "%{size}:%{{rank}}:%1:%{{name}}:%{mac}"


def test_in_arguments_variables_and_paths(cluster, tmp_path):
    job = cluster.start(
        f"dir {tmp_path}", f"env X={GIVEN}", f"stdout {GIVEN}", f"sh echo $X {GIVEN}"
    )
    assert cluster.wait(job) == 0
    assert (tmp_path / WANTED).read_text() == f"{WANTED} {WANTED}\n"


def test_in_a_pipeline(cluster):
    assert cluster.uem("push", "-c", f"true |<[1] echo '{GIVEN}'").stdout == f"{WANTED}\n"


def test_in_the_command_of_map_and_never_in_its_inputs(cluster):
    for command in ("echo", "%{{size}}", "%{size}"), ("echo %{{size}} %{size} {}",):
        printed = cluster.uem("map", *command, input=f"{GIVEN}\n").stdout
        assert printed == f"%{{size}} %{{size}} {GIVEN}\n"
    assert cluster.uem("map", input=f"echo '{GIVEN}'\n").stdout == f"{GIVEN}\n"


def test_any_text_can_be_escaped():
    for pieces in itertools.product(("%", "{", "}", "size", "%{"), repeat=6):
        assert filled(escaped(text := "".join(pieces)), {"size": "1"}) == text
