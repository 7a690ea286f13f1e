"""The pool of KV pages, and the prefix cache over it."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Root:
    """What two sequences must agree on before they may share any page."""

    salt: str | None
    # A digest of the adapter's content, never its name.
    adapter: str | None = None


Key = tuple["Node | Root", bytes]
"""A page's parent and its tokens. Both are compared for equality, and a node equals only itself."""


@dataclass(eq=False, slots=True)
class Node:
    """A full page that anyone with the same prefix may read, and nobody writes."""

    key: Key
    page: int
    # Whether the draft model's cache holds this page too.
    drafted: bool = False


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: list[int] = []
        self._free: list[int] = []
        self._nodes: dict[Key, Node] = {}
        self._published: dict[int, Node] = {}
        # Published pages that nobody holds, the first to be evicted first.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.size - len(self._holders) + len(self._free) + len(self._idle)

    def take(self) -> int:
        """A page to write. Used pages go before untouched ones, whose memory isn't committed yet."""
        if self._free:
            page = self._free.pop()
        elif len(self._holders) < self.size:
            page = len(self._holders)
            self._holders.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._nodes[self._published.pop(page).key]
        self._holders[page] = 1
        return page

    def find(self, key: Key) -> Node | None:
        """Holds the page with this key, if there is one."""
        node = self._nodes.get(key)
        if node:
            self._holders[node.page] += 1
            self._idle.pop(node.page, None)
        return node

    def publish(self, key: Key, page: int) -> Node:
        """If an equal page is there already, the caller is given that one in place of its own."""
        if node := self.find(key):
            self.release([page])
        else:
            node = self._nodes[key] = self._published[page] = Node(key, page)
        return node

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a child is always evicted before its parent.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._published:
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget(self) -> None:
        """Empties the prefix cache. No page may be held."""
        self._free += self._idle
        self._idle.clear()
        self._nodes.clear()
        self._published.clear()
