"""PagePool's prefix cache: worked examples, and a mock cache in which every match is checked."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from stepgraph import OutOfPages, PagePool, append

from support.arrays import assert_same_bits, host, normal, put
from support.bad_input import raises_naming
from support.interrupts import interrupts


def cached(pool, tokens, **salt):
    """Publishes `tokens` from a sequence that then ends, and gives its pages."""
    pool.add("writer", len(tokens))
    pool.publish("writer", tokens, **salt)
    pages = pages_of(pool, "writer")
    pool.free("writer")
    return pages


def pages_of(pool, sequence):
    return pool.tables([sequence])[1][0].tolist()


def matched(pool, tokens, **salt):
    length = pool.match("reader", tokens, **salt)
    assert pool.length("reader") == length
    pool.free("reader")
    return length


@pytest.mark.parametrize(
    ("tokens", "length"),
    [
        ([1, 2, 3, 4, 5, 6], 4),  # the third page was not full
        ([1, 2, 3], 2),
        ([1, 2, 3, 9], 2),
        ([9, 2, 3, 4], 0),
        ([3, 4], 0),  # the same tokens after another prefix
        ([1 + 2**32, 2], 0),
        (np.array([1, 2, 3, 4], np.uint16), 4),
        (bytes([1, 2, 3, 4]), 4),
        ([], 0),
    ],
    ids=str,
)
def test_a_match_is_the_longest_run_of_whole_pages(tokens, length):
    pool = PagePool(8, 2)
    pages = cached(pool, [1, 2, 3, 4, 5])
    assert pool.free_pages == 8
    assert pool.match("a", tokens) == length
    assert pages_of(pool, "a")[: length // 2] == pages[: length // 2]
    assert pool.free_pages == 8 - length // 2


def test_only_equal_salts_match_and_forget_unpublishes_all():
    pool = PagePool(4, 2)
    cached(pool, [1, 2, 1, 2], salt=0)
    assert [matched(pool, [1, 2], salt=salt) for salt in (0, None, 1, "0")] == [2, 0, 0, 0]
    pool.match("held", [1, 2], salt=0)
    pool.forget()
    assert (matched(pool, [1, 2], salt=0), pool.length("held"), pool.free_pages) == (0, 2, 3)


def test_unpublished_pages_go_first_and_then_the_oldest_prefix_from_its_end():
    pool, first, second = PagePool(5, 1), [1, 2], [3, 4]
    cached(pool, first), cached(pool, second)
    matched(pool, first)
    pool.add("a", 2)
    assert (matched(pool, second), matched(pool, first)) == (1, 2)
    with pytest.raises(OutOfPages):
        pool.grow("a", 4)
    pool.grow("a")
    assert (matched(pool, second), matched(pool, first)) == (0, 2)


@pytest.mark.parametrize("salt", ["first", "second"])
def test_a_page_that_had_two_salts_is_found_by_neither_once_it_is_reused(device, salt):
    pool, tokens = PagePool(1, 16), range(16)
    own, foreign = (normal(seed, (16, 8, 128)) for seed in range(2))
    k_pages, v_pages = (put(0 * own[None], device) for _ in range(2))

    def store(sequence, values):
        """Whatever the sequence does not have yet."""
        if rest := 16 - (start := pool.length(sequence)):
            pool.grow(sequence, rest)
            new = put(values[start:], device)
            append(k_pages, v_pages, new, new, pool.slots(sequence, start, 16))

    pool.add("writer", 0)
    store("writer", own)
    for each in "first", "second":
        pool.publish("writer", tokens, salt=each)
    pool.free("writer")
    pool.add("other", 0)
    store("other", foreign)
    pool.free("other")

    found = pool.match("reader", tokens, salt=salt)
    store("reader", own)
    assert_same_bits(host(k_pages)[0], own)
    assert found == 0


def test_growing_into_a_published_page_copies_it():
    pool = PagePool(2, 4)
    (page,) = cached(pool, [1, 2, 3, 4])
    pool.truncate("a", pool.match("a", [1, 2, 3, 4]) - 1)
    source, destination = pool.grow("a")
    assert ((source // 4).tolist(), (destination // 4).tolist()) == ([page] * 3, [1 - page] * 3)
    assert matched(pool, [1, 2, 3, 4]) == 4


def test_only_the_tokens_given_are_published():
    pool = PagePool(4, 2)
    pool.add("a", 6)
    pool.publish("a", [1, 2, 3])
    assert matched(pool, [1, 2, 3, 4]) == 2
    pool.publish("a", range(1, 20))
    assert matched(pool, range(1, 20)) == 6


@pytest.mark.parametrize(
    "change",
    [{"tokens": [1.0, 2.0]}, {"tokens": "ab"}, {"tokens": 3}, {"tokens": [2**63]}, {"salt": []}],
    ids=str,
)
def test_bad_input_is_named_and_starts_nothing(change):
    pool, arguments = PagePool(2, 2), {"tokens": [1, 2]} | change
    pool.add("a", 2)
    for call, sequence in (pool.publish, "a"), (pool.match, "b"):
        with raises_naming(*change):
            call(sequence, **arguments)
    assert "b" not in pool


CALLS = {
    "evict": lambda pool: pool.add("b", 3),
    "match": lambda pool: pool.match("b", [1, 2, 3]),
    "publish": lambda pool: pool.publish("a", [7, 8]),
    "free": lambda pool: pool.free("a"),
    "forget": lambda pool: pool.forget(),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_loses_no_page_and_leaves_no_stale_match(call):
    for interrupted in interrupts():
        pool = PagePool(6, 1)
        cached(pool, [1, 2, 3])
        pool.add("a", 2)
        pool.publish("a", [7])
        interrupted(lambda pool=pool: CALLS[call](pool))
        if call == "evict" and "b" in pool:
            assert matched(pool, [1, 2, 3]) == 1
        for sequence in filter(pool.__contains__, "ab"):
            pool.free(sequence)
        pool.add("all", 6)
        assert sorted(pages_of(pool, "all")) == list(range(6))
        assert matched(pool, [1, 2, 3]) == matched(pool, [7, 8]) == 0


class MockCache(RuleBasedStateMachine):
    """A slot holds its token's whole prefix, as a key does."""

    some_tokens = st.lists(st.integers(0, 1), max_size=7)
    has_sequences = precondition(lambda self: self.tokens)

    def __init__(self):
        super().__init__()
        self.pool, self.slots, self.tokens, self.made = PagePool(9, 2), {}, {}, 0

    def pick(self, number):
        return list(self.tokens)[number % len(self.tokens)]

    def extend(self, name, more):
        try:
            source, destination = self.pool.grow(name, len(more))
        except OutOfPages:
            return
        self.slots |= {to: self.slots[of] for of, to in zip(source, destination, strict=True)}
        for token in more:
            tokens = self.tokens[name] = (*self.tokens[name], token)
            self.slots[self.pool.slots(name, len(tokens) - 1, len(tokens))[0]] = tokens

    @rule(prompt=some_tokens)
    def start(self, prompt):
        self.made += 1
        length = self.pool.match(self.made, prompt)
        self.tokens[self.made] = tuple(prompt[:length])
        self.extend(self.made, prompt[length:])
        self.pool.publish(self.made, tokens := self.tokens[self.made])
        assert matched(self.pool, tokens) == len(tokens) // 2 * 2

    @has_sequences
    @rule(number=st.integers(), dropped=st.integers(0, 3), more=some_tokens)
    def rewrite(self, number, dropped, more):
        name = self.pick(number)
        self.tokens[name] = self.tokens[name][: max(len(self.tokens[name]) - dropped, 0)]
        self.pool.truncate(name, len(self.tokens[name]))
        self.extend(name, more)

    @has_sequences
    @rule(number=st.integers())
    def fork(self, number):
        self.made += 1
        self.pool.fork(parent := self.pick(number), self.made)
        self.tokens[self.made] = self.tokens[parent]

    @has_sequences
    @rule(number=st.integers(), publish=st.booleans())
    def end(self, number, publish):
        tokens = self.tokens.pop(name := self.pick(number))
        if publish:
            self.pool.publish(name, tokens)
        self.pool.free(name)

    @invariant()
    def every_sequence_reads_its_own_tokens(self):
        held = set()
        for name, tokens in self.tokens.items():
            slots = self.pool.slots(name, 0, len(tokens))
            assert [self.slots[x] for x in slots] == [tokens[: n + 1] for n in range(len(tokens))]
            held |= set(slots // 2)
        assert self.pool.free_pages == 9 - len(held)


TestMockCache = MockCache.TestCase
TestMockCache.settings = settings(max_examples=40, deadline=None, database=None, derandomize=True)
