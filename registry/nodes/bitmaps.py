"""Sets of rows as integers, in which bit N stands for row N.

Intersecting two sets of 100,000 rows takes a few microseconds, whatever they hold.
"""

import struct
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator

Bitmap = int

_WINDOW = 1024  # bits that are cut out of a long bitmap at a time
_WINDOW_MASK = (1 << _WINDOW) - 1
_DOUBLE = struct.Struct(">d")


def rows_of(bitmap: Bitmap) -> Iterator[int]:
    """In rising order."""
    first = 0
    while bitmap:
        window = bitmap & _WINDOW_MASK
        skip = _WINDOW if window else (bitmap ^ (bitmap - 1)).bit_length() - 1
        while window:
            lowest = window & -window
            yield first + lowest.bit_length() - 1
            window ^= lowest
        bitmap >>= skip
        first += skip


def is_single(bitmap: Bitmap) -> bool:
    return bitmap == 1 << bitmap.bit_length() >> 1


def sortable(numbers: Iterable[float]) -> int:
    """One natural number that sorts as the tuple does, among tuples of its length."""
    result = 0
    for number in numbers:
        size = int.from_bytes(_DOUBLE.pack(abs(number)))
        result = (result << 64) + (1 << 63) + (size if number > 0 else -size)
    return result


class Column:
    """A natural number for each row, as a bit-sliced index: a bitmap for each binary digit."""

    __slots__ = ("_slices", "values")

    def __init__(self, values: list[int]) -> None:
        self.values = values
        width = max(values, default=0).bit_length()
        spelt = {value: f"{value:0{width}b}" for value in set(values)}
        digits = "".join(map(spelt.__getitem__, reversed(values)))
        self._slices = [int(digits[at::width], 2) for at in reversed(range(width))]

    @property
    def true(self) -> Bitmap:
        """Of a column that holds only 0 and 1."""
        return self._slices[0] if self._slices else 0

    def set(self, row: int, value: int) -> None:
        if changed := self.values[row] ^ value:
            self.values[row], slices, bit = value, self._slices, 1 << row
            slices += [0] * (value.bit_length() - len(slices))
            while changed:
                digit = changed.bit_length() - 1
                slices[digit] ^= bit
                changed ^= 1 << digit

    def insert(self, row: int) -> None:
        """With the value 0."""
        self.values.insert(row, 0)
        below = (1 << row) - 1
        self._slices = [it >> row << row + 1 | it & below for it in self._slices]

    def delete(self, row: int) -> None:
        del self.values[row]
        below = (1 << row) - 1
        self._slices = [it >> row + 1 << row | it & below for it in self._slices]

    def at_least(self, bound: int, among: Bitmap) -> Bitmap:
        if bound <= 0:
            return among
        slices = self._slices
        if bound.bit_length() > len(slices):
            return 0
        lowest = (bound & -bound).bit_length() - 1
        found = slices[lowest]
        for digit in range(lowest + 1, len(slices)):
            if bound >> digit & 1:
                found &= slices[digit]
            elif slices[digit]:
                found |= slices[digit]
        return found & among

    def ascending(self, among: Bitmap) -> Iterator[int]:
        """The rows by value, and then by number. Each is found only when it is asked for."""
        slices = list(filter(None, self._slices))
        later = [(among, len(slices))]
        while later:
            rows, digits = later.pop()
            while digits:
                digits -= 1
                if (higher := rows & slices[digits]) and higher != rows:
                    later.append((higher, digits))
                    rows ^= higher
                    if is_single(rows):
                        break
            yield from rows_of(rows)


class NameSet(Collection[str]):
    """A bitmap with the sorted names of its rows, so that it outlasts a change of rows."""

    __slots__ = ("_count", "bitmap", "names")

    def __init__(self, names: list[str], bitmap: Bitmap) -> None:
        self.names, self.bitmap, self._count = names, bitmap, -1

    def __len__(self) -> int:
        if self._count < 0:
            self._count = self.bitmap.bit_count()
        return self._count

    def __iter__(self) -> Iterator[str]:
        return map(self.names.__getitem__, rows_of(self.bitmap))

    def __contains__(self, name: object) -> bool:
        row = bisect_left(self.names, str(name))
        return bool(self.bitmap >> row & 1) and self.names[row] == name
