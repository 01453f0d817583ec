"""The prefix cache and the pool, against a dictionary of prefixes."""

import random

import pytest

from forerun.cache.pool import PagePool
from forerun.cache.radix import RadixCache


@pytest.mark.parametrize("page_size", [1, 2, 5])
@pytest.mark.parametrize("seed", range(4))
def test_random_use(seed, page_size):
    rng, pool = random.Random(seed), PagePool(60, page_size)
    radix, contents, holders = RadixCache(pool), {}, []  # contents: what each page was filled from
    for _ in range(400):
        salt, tokens = rng.choice([None, "a"]), [rng.randrange(2) for _ in range(rng.randrange(25))]
        prefixes = [(salt, tokens[:end]) for end in range(page_size, len(tokens) + 1, page_size)]
        cached = [contents[page] for page in radix.pages()]
        pages = radix.match(salt, tokens)
        assert [contents[page] for page in pages] == [prefix for prefix in prefixes if prefix in cached]

        pool.share(pages)
        missing = pool.pages_for(len(tokens)) - len(pages)
        if missing <= pool.available:
            radix.evict(missing)
            fresh = pool.allocate(missing)
            contents.update(zip(fresh, prefixes[len(pages) :], strict=False))
            pages = pages + fresh
            radix.insert(salt, tokens, pages)
        holders.append(pages)
        while len(holders) > rng.randrange(4):
            pool.release(holders.pop(rng.randrange(len(holders))))
        pool.audit([page for pages in holders for page in pages], radix.pages())


def test_the_least_recently_used_end_goes_first():
    pool = PagePool(6, 1)
    radix = RadixCache(pool)
    for tokens in [1, 2, 3], [7, 8, 9]:
        radix.insert(None, tokens, pages := pool.allocate(3))
        pool.release(pages)
    radix.match(None, [1, 2])
    radix.evict(2)
    assert [len(radix.match(None, tokens)) for tokens in ([1, 2, 3], [7, 8, 9])] == [2, 2]


def test_the_audit_finds_a_leak_and_a_page_is_not_released_twice():
    pool = PagePool(4, 2)
    pages = pool.allocate(2)
    with pytest.raises(AssertionError, match="leaked"):
        pool.audit(pages[:1], [])
    pool.release(pages)
    with pytest.raises(AssertionError, match="twice"):
        pool.release(pages)
