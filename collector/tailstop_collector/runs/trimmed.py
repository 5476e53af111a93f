"""What lets a long open run go on with only its latest spans in memory.

Most new spans follow those that a run has, and have nothing to do with its early ones. So when memory is short a run
is trimmed: it keeps its totals, its last spans, and hashes of the ids that it let go. If a span turns out to need more
than that, `NeedsWholeRun` is raised, and the run is read from the store. The result is the same either way.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable


class NeedsWholeRun(Exception):
    """The trimmed run is left half changed, and must be thrown away."""


class IdSet:
    """A set of ids in eight bytes each. Two different ids are taken for one with a chance of one in 2**64."""

    __slots__ = ("_hashes",)

    def __init__(self) -> None:
        self._hashes = array("q")

    def __len__(self) -> int:
        return len(self._hashes)

    def __contains__(self, id: str) -> bool:
        return self._find(id)[1]

    def add(self, id: str) -> None:
        place, found = self._find(id)
        if not found:
            self._hashes.insert(place, hash(id))

    def update(self, ids: Iterable[str]) -> None:
        for id in ids:
            self.add(id)

    def discard(self, id: str) -> None:
        place, found = self._find(id)
        if found:
            del self._hashes[place]

    def _find(self, id: str) -> tuple[int, bool]:
        place = bisect_left(self._hashes, code := hash(id))
        return place, place < len(self._hashes) and self._hashes[place] == code
