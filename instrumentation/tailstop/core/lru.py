"""A bounded cache."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Forgets what was used least recently, once the entries' weights pass `capacity`.

    It keeps two generations and drops the older one whole. That needs no lock, so a fork can leave none held.
    """

    def __init__(self, capacity: int) -> None:
        self._half, self._weight = capacity // 2, 0
        self._new: dict[K, tuple[V, int]] = {}
        self._old: dict[K, tuple[V, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._new or self._old)

    def get(self, key: K) -> V | None:
        if entry := self._new.get(key):
            return entry[0]
        return self.put(key, *entry) if (entry := self._old.get(key)) else None

    def put(self, key: K, value: V, weight: int = 1) -> V:
        if self._weight > self._half:
            self._old, self._new, self._weight = self._new, {}, 0
        replaced = self._new.get(key)
        self._weight += weight - (replaced[1] if replaced else 0)
        self._new[key] = value, weight
        self._old.pop(key, None)
        return value

    def drop(self, key: K) -> None:
        self._old.pop(key, None)
        if dropped := self._new.pop(key, None):
            self._weight -= dropped[1]
