"""XML as a tree whose elements know their lines. No entity is expanded, and nothing is fetched."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import dataclass, field
from xml.parsers import expat

MAX_BYTES = 1 << 20
MAX_DEPTH = 32


@dataclass
class Element:
    name: str
    attributes: dict[str, str]
    line: int
    text: str = ""
    children: "list[Element]" = field(default_factory=list)

    def all(self, path: str) -> "list[Element]":
        """The descendants at a path like `devices/disk`."""
        name, _, rest = path.partition("/")
        found = [child for child in self.children if child.name == name]
        return [it for child in found for it in child.all(rest)] if rest else found

    def value(self, path: str, attribute: str = "") -> str:
        """An attribute or the text of the first such descendant, or else nothing."""
        for element in self.all(path):
            return element.attributes.get(attribute, "") if attribute else element.text
        return ""


def parse(data: bytes) -> Element:
    """Raises ValueError, which names the line."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    # An editor that saves UTF-16 leaves the declaration as it was.
    parser = expat.ParserCreate("UTF-16" if data[:2] in (BOM_UTF16_BE, BOM_UTF16_LE) else None)
    parser.buffer_text = True
    opened = [Element("", {}, 0)]

    def begin(name: str, attributes: dict[str, str]) -> None:
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"elements are nested more than {MAX_DEPTH} deep")
        values = {key: value.strip() for key, value in attributes.items()}
        opened.append(Element(name, values, parser.CurrentLineNumber))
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
        place = f"line {error.lineno}, column {error.offset + 1}"
        raise ValueError(f"{place}: bad XML: {expat.ErrorString(error.code)}") from None
    except (ValueError, LookupError) as error:  # the latter for an unknown encoding
        raise ValueError(f"line {parser.CurrentLineNumber}: {error}") from None
    return opened[0].children[0]
