"""XML as a tree whose elements know their lines. No entity is expanded, and nothing is fetched."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

MAX_BYTES = 1 << 20
MAX_DEPTH = 32

_START = re.compile(rb"^[ \t]*(?=<)", re.MULTILINE)


@dataclass
class Element:
    name: str
    attributes: dict[str, str]
    line: int
    text: str = ""
    children: "list[Element]" = field(default_factory=list)

    def all(self, path: str) -> "list[Element]":
        """The descendants at a path like `devices/disk` or `devices/*`."""
        name, _, rest = path.partition("/")
        found = [child for child in self.children if name in (child.name, "*")]
        return [it for child in found for it in child.all(rest)] if rest else found

    def value(self, path: str, attribute: str = "") -> str:
        """An attribute or the text of the first such descendant, or else nothing."""
        for element in self.all(path):
            return element.attributes.get(attribute, "") if attribute else element.text
        return ""

    def word(self, attribute: str) -> str:
        return self.attributes.get(attribute, "").lower()


def parse(data: bytes) -> Iterator[Element]:
    """Each document's root. Lines of other text around them, as a terminal has, are skipped.

    Raises ValueError, which names the line.
    """
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    encoding = None
    # An editor that saves UTF-16 leaves the declaration as it was.
    if data[:2] in (BOM_UTF16_BE, BOM_UTF16_LE):
        data, encoding = data.decode("utf-16").encode(), "UTF-8"
    elif data.startswith(BOM_UTF8):
        data, encoding = data.removeprefix(BOM_UTF8), "UTF-8"
    lines = 0
    while start := _START.search(data):
        lines += data.count(b"\n", 0, start.end())
        data = data[start.end() :]
        root, end = _document(data, encoding, lines)
        yield root
        lines += data.count(b"\n", 0, end)
        data = data[end:]


def _document(data: bytes, encoding: str | None, lines_before: int) -> tuple[Element, int]:
    """The first one's root, and where it ends."""
    parser = expat.ParserCreate(encoding)
    parser.buffer_text = True
    opened = [Element("", {}, 0)]

    def begin(name: str, attributes: dict[str, str]) -> None:
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"elements are nested more than {MAX_DEPTH} deep")
        values = {key: value.strip() for key, value in attributes.items()}
        opened.append(Element(name, values, lines_before + parser.CurrentLineNumber))
        opened[-2].children.append(opened[-1])

    def end(name: str) -> None:
        element = opened.pop()
        element.text = element.text.strip()

    def add(text: str) -> None:
        opened[-1].text += text

    def refuse(*_: object) -> None:
        raise ValueError("<!DOCTYPE> is not supported")

    parser.StartElementHandler, parser.EndElementHandler = begin, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = add, refuse
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        if len(opened) == 1 and opened[0].children:
            return opened[0].children[0], parser.ErrorByteIndex
        place = f"line {lines_before + error.lineno}, column {error.offset + 1}"
        raise ValueError(f"{place}: bad XML: {expat.ErrorString(error.code)}") from None
    except (ValueError, LookupError) as error:  # the latter for an unknown encoding
        raise ValueError(f"line {lines_before + parser.CurrentLineNumber}: {error}") from None
    return opened[0].children[0], len(data)
