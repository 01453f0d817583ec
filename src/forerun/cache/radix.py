"""The prefix cache: a radix tree of whole pages for each cache salt."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from forerun.cache.pool import PagePool


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    key: Hashable  # its first page's tokens, and at the top also the salt
    tokens: list[int]
    pages: list[int]
    children: dict[Hashable, "_Node"] = field(default_factory=dict)


class RadixCache:
    def __init__(self, pool: PagePool, on_evict: Callable[[list[int]], None] = lambda pages: None) -> None:
        self._pool, self._on_evict = pool, on_evict
        self._root = _Node(None, None, [], [])
        # Least recently used first. A use touches a path from its end upward, so the first node is always a leaf.
        self._by_use: OrderedDict[_Node, None] = OrderedDict()
        self.page_count = 0

    def match(self, salt: str | None, tokens: list[int]) -> list[int]:
        """The pages of the longest cached prefix."""
        node, pages = self._descend(salt, tokens)
        self._touch(node)
        return pages

    def insert(self, salt: str | None, tokens: list[int], pages: Sequence[int]) -> list[int]:
        """Cache the whole pages of `tokens`, and return them. Where the cache has their like, it keeps its own."""
        size = self._pool.page_size
        node, known = self._descend(salt, tokens)
        new = list(pages[len(known) : len(tokens) // size])
        if new:
            rest = tokens[len(known) * size :][: len(new) * size]
            key = self._key(node, salt, rest, 0)
            node.children[key] = _Node(node, key, rest, new)
            node = node.children[key]
            self._pool.cache(new)
            self.page_count += len(new)
        self._touch(node)
        return known + new

    def evict(self, free: int) -> None:
        """Drop the least recently used ends until this many pages are free, or nothing is left."""
        while self._by_use and self._pool.free < free:
            leaf = next(iter(self._by_use))
            kept = max(len(leaf.pages) - (free - self._pool.free), 0)
            self._pool.uncache(leaf.pages[kept:])
            self._on_evict(leaf.pages[kept:])
            self.page_count -= len(leaf.pages) - kept
            del leaf.pages[kept:], leaf.tokens[kept * self._pool.page_size :]
            if not kept:
                assert leaf.parent is not None
                del leaf.parent.children[leaf.key], self._by_use[leaf]

    def pages(self) -> Iterator[int]:
        return (page for node in self._by_use for page in node.pages)

    def _key(self, parent: _Node, salt: str | None, tokens: list[int], start: int) -> Hashable:
        page = tuple(tokens[start : start + self._pool.page_size])
        return (salt, page) if parent is self._root else page

    def _descend(self, salt: str | None, tokens: list[int]) -> tuple[_Node, list[int]]:
        """The node where the match ends, split there if need be, and the pages down to it."""
        size, node, pages = self._pool.page_size, self._root, list[int]()
        while child := node.children.get(self._key(node, salt, tokens, len(pages) * size)):
            ahead = tokens[len(pages) * size : len(pages) * size + len(child.tokens)]
            if ahead != child.tokens:
                pairs = enumerate(zip(ahead, child.tokens, strict=False))
                child = self._split(node, child, next((i for i, (a, b) in pairs if a != b), len(ahead)) // size)
            node = child
            pages += node.pages
        return node, pages

    def _split(self, parent: _Node, lower: _Node, pages: int) -> _Node:
        tokens = pages * self._pool.page_size
        upper = parent.children[lower.key] = _Node(parent, lower.key, lower.tokens[:tokens], lower.pages[:pages])
        del lower.tokens[:tokens], lower.pages[:pages]
        lower.parent, lower.key = upper, self._key(upper, None, lower.tokens, 0)
        upper.children[lower.key] = lower
        return upper

    def _touch(self, node: _Node) -> None:
        while node.parent is not None:
            self._by_use[node] = None
            self._by_use.move_to_end(node)
            node = node.parent
