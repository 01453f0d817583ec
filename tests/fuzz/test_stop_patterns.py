"""Random stop patterns, stop strings and texts, against `re.search` on each prefix of the text."""

import itertools
import os
import random
import re
import warnings

import pytest

from forerun.api import regex_budget, regex_prefilter
from forerun.api.regex_budget import BURST_STEPS
from forerun.api.stop_patterns import PatternSearch, read_patterns
from forerun.api.stop_strings import StringSearch
from forerun.errors import RequestError

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
SEED = int(os.environ.get("FUZZ_SEED", 0))

ALPHABET = "aaaabbbA \n1é"
CHARS = [*"aaabbA .", r"\n", r"\w", r"\W", r"\s", r"\d", "[ab]", "[^a]", r"[^\sb]", "[A-Z]", "É"]
ANCHORS = ["^", "$", r"\b", r"\B", r"\A", r"\Z"]
QUANTIFIERS = ["*", "+", "?", "{2}", "{3}", "{2,}", "{3,}", "{0,2}", "{1,3}", "{2,4}", "{0}"]
GROUPS = ["(?:", "(?:", "(?:", "(?>", "(?=", "(?!", "(?i:", "(?s:", "(?m:", "(?-i:"]


def generate_pattern(rng, depth, group_count=0):
    """References are to the first `group_count` groups, which the caller puts before the result."""
    items = []
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 2, 3])):
        roll = rng.random()
        if roll < 0.1:
            items.append(rng.choice(ANCHORS))
            continue
        if roll < 0.18:
            item = rng.choice(["(?<=", "(?<!"]) + generate_fixed_width_pattern(rng, depth) + ")"
        elif roll < 0.45 and depth:
            branches = [generate_pattern(rng, depth - 1, group_count) for _ in range(rng.choice([1, 1, 2, 3]))]
            item = rng.choice(GROUPS) + "|".join(branches) + ")"
        elif roll < 0.65 and group_count:
            group = rng.randint(1, group_count)
            item = rf"\{group}" if roll < 0.6 else f"(?({group}){rng.choice(CHARS)}|{rng.choice(['', *CHARS])})"
        else:
            item = rng.choice(CHARS)
        items.append(item + (rng.choice(QUANTIFIERS) + rng.choice(["", "", "?", "+"]) if rng.random() < 0.4 else ""))
    return "".join(items)


def generate_fixed_width_pattern(rng, depth):
    items = [*CHARS, *ANCHORS, "(?:ab|b.)", "a{2}"]
    if depth:
        items += [f"(?={generate_pattern(rng, depth - 1)})", f"(?<!{generate_fixed_width_pattern(rng, depth - 1)})"] * 3
    return "".join(rng.choices(items, k=rng.randint(1, 2)))


def generate_regular_pattern(rng):
    return rng.choice(["", "", "", "(?i)", "(?m)", "(?s)", "(?a)", "(?ai)"]) + "".join(
        generate_pattern(rng, depth) for depth in (2, 1)
    )


def generate_backreference_pattern(rng):
    first_group = f"({generate_pattern(rng, 1)}){rng.choice(['', '', '?', '{2}'])}"
    second_group = f"({generate_pattern(rng, 0, 1)})"
    return (
        rng.choice(["", "", "(?i)"])
        + first_group
        + second_group
        + generate_pattern(rng, 1, 2)
        + rng.choice([r"\1", r"\2"])
    )


def generate_repetition_pattern(rng):
    suffix = "".join(rng.choices(CHARS, k=rng.choice([0, 0, 1, 1, 2])))
    group = f"({rng.choice(CHARS + ['.'] * 9)}{rng.choice(QUANTIFIERS)}{rng.choice(['', '?'])}{suffix})"
    copies = r"\1" * rng.randint(1, 2) + rng.choice(["", *QUANTIFIERS]) + rng.choice(["", "?"])
    return rng.choice(["", "(?s)", "(?i)"]) + group + copies


def generate_separated_pattern(rng):
    """Return a pattern of the form that `regex_prefilter` searches for."""
    body = rng.choice([".+", ".+?", ".{2,3}", r"[^b]*b", r"(?:\w+\s){1,2}", "a|ab|b+", "(a|b).", "[ab]+"])
    separator = rng.choice(["", r"\s*", r"\n", "a?", ".{0,2}", "b+?", r"a?\s*"])
    copies = rng.choice(["{0}\\1", "{0}\\1{0}\\1", "{0}\\1+", "(?:{0}\\1){{2,}}", "({0}\\1){{1,3}}?"])
    anchor = rng.choice(["", "", "$", r"\Z", r"\b", r"\B"])
    return f"{rng.choice(['', '(?s)', '(?i)', '(?m)'])}({body}){copies.format(separator)}{anchor}"


def generate_tokens(rng, max_length):
    alphabet = rng.choice([ALPHABET, ALPHABET, "ab", "aab\n"])
    fragments = [*alphabet, *["".join(rng.choices(alphabet, k=rng.randint(2, 3)))] * 4]
    text = "".join(rng.choices(fragments, k=max_length))[:max_length]
    cuts = sorted(rng.choices(range(1, max_length), k=rng.randrange(max_length)))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, max_length])]


def check_search(search, oracles, tokens):
    """Return whether a stop matched. `oracles` maps each stop to its compiled pattern."""
    text = ""
    for token in tokens:
        text += token
        released_length = search.partial_start
        expected = [(*match.span(), stop) for stop, oracle in oracles.items() if (match := oracle.search(text))]
        assert sorted(search.feed_token(token)) == sorted(expected), (list(oracles), tokens)
        if expected:
            assert min(expected)[0] >= released_length, (list(oracles), tokens)
            return True
        assert released_length <= search.partial_start <= len(text)
    return False


@pytest.mark.parametrize(
    ("generate_source", "case_count", "text_length"),  # The oracle can take exponential time in `text_length`.
    [
        (generate_regular_pattern, 500, 7),
        (generate_backreference_pattern, 200, 7),
        (generate_repetition_pattern, 200, 24),
        (generate_separated_pattern, 200, 24),
    ],
)
def test_patterns_match_as_re_does(generate_source, case_count, text_length, monkeypatch):
    rng, match_count, over_budget = random.Random(SEED), 0, set()
    for _ in range(case_count * SCALE):
        monkeypatch.setattr(regex_budget, "MAX_CACHE_ENTRIES", rng.choice([30, 50_000, 50_000]))
        monkeypatch.setattr(regex_prefilter, "SWITCH_STEPS", BURST_STEPS - rng.choice([-1, -1, 100, BURST_STEPS]))
        source = generate_source(rng)
        if not 0 < len(source) <= 256:
            continue
        oracle = re.compile(source)
        try:
            patterns = read_patterns(source)
        except RequestError as error:
            # Before Python 3.14, \B fails on the empty text.
            assert "matches the empty text" in str(error) and (oracle.match("") or r"\B" in source), source
            continue
        for _ in range(4):
            tokens = generate_tokens(rng, text_length)
            try:
                match_count += check_search(PatternSearch(patterns), {source: oracle}, tokens)
            except RequestError as error:
                assert "takes too long" in str(error) and (len(source) > 40 or r"\1" in source), source
                over_budget.update([source] * (len(source) <= 40))
                break
    # No search for a backreference is linear, so even a short pattern can exceed the budget, but that must be rare.
    assert len(over_budget) <= case_count * SCALE // 1000, over_budget
    assert match_count > case_count * SCALE // 5


def test_arbitrary_syntax_is_compiled_or_rejected():
    rng, accepted_count = random.Random(SEED), 0
    fragments = [
        *"()[]{}|*+?^$.\\-,ae19 #",
        *GROUPS,
        *QUANTIFIERS,
        "(?x)",
        "(?<=",
        "(?(1)",
        r"\1",
        "{4294967294}",
        "{e}",
    ]
    for _ in range(1000 * SCALE):
        source = "".join(rng.choices(fragments, k=rng.randint(1, 6)))
        with warnings.catch_warnings(action="ignore"):
            try:
                patterns = read_patterns(source)
            except RequestError:
                continue
            oracle = re.compile(source)
        accepted_count += 1
        if "4294967294" not in source:
            check_search(PatternSearch(patterns), {source: oracle}, [*generate_tokens(rng, 5), source[:5]])
    assert accepted_count > 50 * SCALE


def test_stop_strings_match_and_hold_back_the_longest_prefix():
    rng = random.Random(SEED)
    for _ in range(1000 * SCALE):
        stops = sorted({"".join(rng.choices("aab\n", k=rng.randint(1, 7))) for _ in range(rng.randint(1, 4))})
        search, tokens = StringSearch(stops), generate_tokens(rng, 16)
        if not check_search(search, {stop: re.compile(re.escape(stop)) for stop in stops}, tokens):
            text = "".join(tokens)
            starts = (start for start in range(len(text) + 1) if any(stop.startswith(text[start:]) for stop in stops))
            assert search.partial_start == next(starts)
