"""The limits of `stop_regex`, its hold-back, and the cases that the fuzzer's short texts do not reach."""

import random
import re
import sys

import pytest

from forerun.api.regex_budget import BURST_STEPS, MAX_CACHE_ENTRIES, STEPS_PER_TOKEN
from forerun.api.regex_charsets import get_case_variants
from forerun.api.stop_patterns import PatternBatch, PatternSearch, read_patterns
from forerun.api.stop_strings import StringSearch
from forerun.errors import RequestError
from tests.api.scripted import ids
from tests.tiny import END


def find_span(search, text):
    """Feed `text` in tokens of 4 characters, and return the span of the first match."""
    for start in range(0, len(text), 4):
        if matches := search.feed_token(text[start : start + 4]):
            return min(matches)[:2]
    return None


def generate_prose(line_count):
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(3, 8))) for _ in range(300)]
    return "".join(" ".join(rng.sample(words, 90)) + ".\n" for _ in range(line_count))


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        (r"(a?|b?){40}\b", "  ab", (2, 4)),
        (r"(a+)+b", "a" * 5000, None),
        (r"(a|aa)+\1b(?<=cb)", "a" * 5000, None),
        ("x{e}", "hello x{e}", (6, 10)),
        ("(?x) a b  # comment", "a b ab", (4, 6)),
        ("(?s)<a>.*</a>", "x<a>" + "y" * 5000 + "</a>", (1, 5008)),
        ("a{3000}", "b" + "a" * 3000, (1, 3001)),
        ("(" * 127 + "a" + ")" * 127, "ba", (1, 2)),
        ("(?i)[" + "\u0100-\uffff" * 80 + "]", "a\xff", (1, 2)),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_pattern_finds_the_expected_span(source, text, expected):
    assert find_span(PatternSearch(read_patterns(source)), text) == expected


@pytest.mark.parametrize(
    "sources",
    [
        [rf"(?i)\b{index}x[a-z]+y" for index in range(32)],
        [rf"\w+ {index}" for index in range(32)],
        [r".{1000}", r".{900,}\."],
        [r".{500}@", r"the.{0,200}END"],
        [r"(.+)\1{5}", r"(?s)(.{20,}?)\1{2,}", r"(.+\n)\1\1"],
        [r"\b(\w+)\s+\1\s+\1\b", r"(?m)^(.+\n)\1"],
    ],
)
def test_ordinary_patterns_stay_within_the_budget(sources):
    patterns = read_patterns(sources)
    assert find_span(PatternSearch(patterns), generate_prose(12)) is None
    assert patterns.budget.remaining_steps > BURST_STEPS * 0.9


@pytest.mark.parametrize(
    "source",
    [
        r"(?i)(.{15,})\1\1",
        r"(.{10,50})\s*\1\s*\1",
        r"((?:\w+\s+){3,10})\1{2,}",
        r"([^.]+\.)(?:\s*\1){2}",
        r"(.{8,})\n\1",
        r"(.{10,}?)\1+$",
    ],
)
def test_loop_pattern_finds_a_loop_after_long_prose(source):
    prose = generate_prose(8)
    loop = "It goes on and on.\n" * 3 + "it goes on and on " * 3 + "end"
    text, oracle, start = prose + loop, re.compile(source), len(prose) // 4 * 4 - 8
    expected = next(filter(None, (oracle.search(text, start, end) for end in range(start, len(text) + 4, 4)))).span()
    assert find_span(PatternSearch(read_patterns(source)), text) == expected


@pytest.mark.parametrize(
    ("source", "text", "held_text"),
    [
        (r"\d+!", "a 12", "12"),
        (r"(?<=a)bc", "xb ab", "b"),
        (r"(?<=a)bc", "ab xb", ""),
        (r"a(?=bcd)", "xabc", "abc"),
        (r"^ab", "xa", ""),
        (r"\bab", "xa", ""),
        (r"(\w) \1", "a b c", "c"),
        (r"(.+)\1{3}", "line\nabc", "abc"),
    ],
)
def test_only_a_possible_start_of_a_match_is_held_back(source, text, held_text):
    search = PatternSearch(read_patterns(source))
    assert find_span(search, text) is None
    assert text[search.partial_start :] == held_text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (r"(?=(a+))\1", "group 1 from outside its lookaround"),
        (r"(a)b(?<!\1)", "group 1 inside a lookbehind"),
        (r"(?(1)a|b)(c)", "group 1 before the end of that group"),
        (r"(?<=a+)b", "fixed-width"),
        (r"(a?|b?){40}", "matches the empty text"),
        (r"(){4000000000}\b", "takes too long"),
    ],
)
def test_unsupported_pattern_is_rejected_with_its_cause(source, message):
    with pytest.raises(RequestError, match=message):
        read_patterns(source)


def test_sequences_of_a_batch_share_one_burst():
    """Each pattern fits in a burst of its own."""
    batch, text = PatternBatch(1024), generate_prose(1)[:80]
    pattern_sets = [read_patterns(rf"(.+)b\1{{{index}}}x") for index in range(1, 21)]
    for patterns in pattern_sets:
        batch.add_patterns(patterns)
    assert find_span(PatternSearch(pattern_sets[0]), text) is None
    with pytest.raises(RequestError, match=f"{STEPS_PER_TOKEN} steps for each token"):
        for patterns in pattern_sets[1:]:
            find_span(PatternSearch(patterns), text)


def test_batch_shares_equal_patterns_and_limits_their_total_length():
    batch, pattern_sets = PatternBatch(2), [read_patterns("a" * 256) for _ in range(3)]
    batch.add_patterns(pattern_sets[0])
    batch.add_patterns(pattern_sets[1])
    assert pattern_sets[0].matchers["a" * 256] is pattern_sets[1].matchers["a" * 256]
    with pytest.raises(RequestError, match="512 characters"):
        batch.add_patterns(pattern_sets[2])


def test_cache_is_bounded_for_a_pattern_with_exponentially_many_states():
    patterns = read_patterns("a[ab]{30}c")
    text = "".join(random.Random(0).choices("ab", k=16_000)) + "a" * 31 + "c"
    assert find_span(PatternSearch(patterns), text) == (16_000, 16_032)
    assert len(patterns.matchers["a[ab]{30}c"]._states) < MAX_CACHE_ENTRIES // 6


def test_case_variants_agree_with_re():
    cased = "".join(
        char for char in map(chr, range(sys.maxunicode + 1)) if char.lower() != char or char.upper() != char
    )
    for char in cased:
        assert list(get_case_variants(char, int(re.IGNORECASE))) == re.findall(f"(?i){char}", cased)


def test_stop_strings_with_long_shared_prefixes_take_amortised_constant_work(monkeypatch):
    search = StringSearch(["a" * 1022 + chr(0x100 + index) + "b" for index in range(32)])
    text, probes, is_prefix = ("a" * 2000 + "c") * 2 + "a" * 1022 + "\u0100b", [], search._is_prefix
    monkeypatch.setattr(search, "_is_prefix", lambda suffix: probes.append(len(suffix)) or is_prefix(suffix))
    assert find_span(search, text) == (len(text) - 1024, len(text))
    assert len(text) // 4 < len(probes) < 2 * len(text)


@pytest.mark.parametrize("skip_special_tokens", [False, True])
@pytest.mark.parametrize("no_stop_trim", [False, True])
@pytest.mark.parametrize(
    ("stop_params", "matched"), [({"stop": "<|start|>"}, "<|start|>"), ({"stop_token_ids": [257]}, 257)]
)
def test_no_stop_trim_keeps_a_special_stop_token(scripted, stop_params, matched, no_stop_trim, skip_special_tokens):
    engine, core = scripted()
    core.runs = [[*ids("a"), 257, *ids("b"), END]]
    params = stop_params | {"no_stop_trim": no_stop_trim, "skip_special_tokens": skip_special_tokens}
    response = engine.generate("x", params)
    assert response["text"] == ("a<|start|>" if no_stop_trim else "a")
    assert response["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}


def test_no_stop_trim_skips_special_tokens_that_the_request_does_not_name(scripted):
    engine, core = scripted()
    core.runs = [[*ids("a"), 257, *ids("b"), END]]
    assert engine.generate("x", {"no_stop_trim": True, "stop": "z"})["text"] == "ab"
