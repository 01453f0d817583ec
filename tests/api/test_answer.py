"""Text, stops and counts, in every grouping of the tokens, against the tokenizer's own decoding."""

import itertools
import random
import re

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers

from forerun.api.answer import Answer
from forerun.api.params import read_params
from forerun.api.text import TextStream
from forerun.api.tokenizer import Tokenizer
from forerun.engine.messages import Job
from tests.api.scripted import logprob, updates
from tests.tiny import byte_tokenizer

CORPUS = ["the cat sat on the mat", "naïve café 日本語 🙂", "STOP stop\n\nhere"]


def merged_bytes():
    """Some of its tokens end in the middle of a character that they did not begin."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS * 2, vocab_size=285, special_tokens=["</s>"], show_progress=False)
    core = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def sentencepiece():
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("S", "T"), ("O", "P")]
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyzSTOPé"]
    vocabulary = {name: at for at, name in enumerate(names + [left + right for left, right in merges])}
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.fixture(scope="module", params=[byte_tokenizer, merged_bytes, sentencepiece])
def tokenizer(request):
    return Tokenizer(request.param())


def continuation(tokenizer, tokens, **options):
    prompt = tokenizer.encode("the")
    return tokenizer.backend.decode(prompt + tokens, **options).removeprefix("the")


def groupings(tokens):
    for cuts in itertools.product([False, True], repeat=len(tokens) - 1):
        edges = [0, *(at for at, cut in enumerate(cuts, 1) if cut), len(tokens)]
        yield [tokens[start:end] for start, end in itertools.pairwise(edges)]


def params_of(**given):
    return read_params(given, {}, 1000, lambda: None)


def play(tokenizer, runs, cap, **given):
    """The pieces that a stream gets if it reads after each update."""
    params = params_of(**given)
    job = Job(0, [0], cap, params.sampling, [tokenizer.end_token], top_logprobs=1)
    answer = Answer(job, 0, "", params, tokenizer)
    pieces = []
    for update in updates(job, runs):
        answer.add(update)
        pieces.append(answer.take())
        if answer.finish:
            return pieces


def expected(tokenizer, tokens, cap, stops, keep):
    """Decode each prefix whole, and look in it."""
    for count, token in enumerate(tokens[:cap], 1):
        if token == tokenizer.end_token:
            return continuation(tokenizer, tokens[: count - 1]), count, {"type": "stop", "matched": token}
        text = continuation(tokenizer, tokens[:count])
        if found := sorted((text.index(stop), len(stop), stop) for stop in stops if stop in text):
            start, length, stop = found[0]
            return text[: start + length * keep], count, {"type": "stop", "matched": stop}
    return text, cap, {"type": "length", "length": cap}


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        ("a STOP b", ["STOP"]),
        ("aaab c", ["aab"]),
        ("ST STO", ["STOP"]),
        ("é日本 a", ["日本"]),
        ("a🙂 the", ["he", "the"]),
        ("abcd e", ["abcd", "bc"]),
        ("a\n\nb", ["\n\n", "zz"]),
        ("é 🙂", []),
    ],
)
@pytest.mark.parametrize("keep", [False, True])
def test_every_grouping_gives_the_same_answer(tokenizer, text, stops, keep):
    tokens = tokenizer.encode(text)
    truth, count, finish = expected(tokenizer, tokens, len(tokens), stops, keep)
    for runs in groupings(tokens):
        pieces = play(tokenizer, runs, len(tokens), stop=stops, no_stop_trim=keep)
        assert "".join(piece.text for piece in pieces) == truth
        assert [token for piece in pieces for token in piece.tokens] == tokens[:count]
        assert [value for piece in pieces for value in piece.scores.own] == list(map(logprob, range(count)))
        assert sum(len(piece.scores.top) for piece in pieces) == count
        assert (pieces[-1].completion_tokens, pieces[-1].finish) == (count, finish)


def test_the_earliest_of_stop_end_and_cap_decides(tokenizer):
    chance = random.Random(0)
    finishes = set()
    for _ in range(400):
        tokens = tokenizer.encode("".join(chance.choices(["a", "t", " the", "\n", "at"], k=12)))
        tokens.insert(chance.randrange(len(tokens) + 1), tokenizer.end_token)
        stops = ["".join(chance.choices("at \nhe", k=chance.randint(1, 3))) for _ in range(chance.randrange(3))]
        cap = chance.randint(1, len(tokens))
        edges = sorted({0, len(tokens), *chance.choices(range(len(tokens)), k=3)})
        pieces = play(tokenizer, [tokens[a:b] for a, b in itertools.pairwise(edges)], cap, stop=stops)
        got = "".join(piece.text for piece in pieces), pieces[-1].completion_tokens, pieces[-1].finish
        assert got == expected(tokenizer, tokens, cap, stops, False)
        finishes.add(type(got[2].get("matched")))
    assert finishes == {str, int, type(None)}


def test_stop_patterns_against_a_search_of_each_prefix(tokenizer):
    chance = random.Random(2)
    patterns = [r"a+t", r"\bthe", r"(?<=t )t", r"^at", r"\n[^\n]*\n", r"(?m)^t", r"t{3}|h.*a", r"a(?=\n)"]
    matched = set()
    for _ in range(300):
        tokens = tokenizer.encode("".join(chance.choices(["a", "t", " the", "\n", "at"], k=10)))
        asked, keep = chance.sample(patterns, 2), chance.random() < 0.5
        for count in range(1, len(tokens) + 1):
            truth = continuation(tokenizer, tokens[:count])
            if found := [(*match.span(), pattern) for pattern in asked if (match := re.search(pattern, truth))]:
                truth = truth[: min(found)[keep]]
                matched.add(min(found)[2])
                break
        pieces = play(tokenizer, [tokens[:1], tokens[1:]], len(tokens), stop_regex=asked, no_stop_trim=keep)
        assert ("".join(piece.text for piece in pieces), pieces[-1].completion_tokens) == (truth, count)
    assert len(matched) >= len(patterns) - 1


def test_only_what_may_begin_a_stop_is_held(tokenizer):
    stream = TextStream(tokenizer, params_of(stop="cat!"))
    assert "".join(map(stream.add, tokenizer.encode("a cab ca"))).strip(" ") == "a cab"
    assert stream.end() == "ca"


@pytest.mark.parametrize("make", [byte_tokenizer, merged_bytes])
@pytest.mark.parametrize("skip", [False, True])
def test_any_tokens_decode_as_the_tokenizer_does(make, skip):
    """That includes broken characters, special tokens, and ids that only pad the model's vocabulary."""
    tokenizer, chance = Tokenizer(make()), random.Random(1)
    for _ in range(300):
        tokens = chance.choices(range(len(tokenizer.backend) + 5), k=20)
        stream = TextStream(tokenizer, params_of(skip_special_tokens=skip))
        text = "".join(map(stream.add, tokens)) + stream.end()
        assert text == continuation(tokenizer, tokens, skip_special_tokens=skip)


def test_a_stray_byte_spoils_no_other_character():
    tokenizer = Tokenizer(sentencepiece())
    stream = TextStream(tokenizer, params_of())
    tokens = tokenizer.backend.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in "日".encode() + b"\xff\xe6"])
    assert "".join(map(stream.add, tokens)) + stream.end() == "日\ufffd\ufffd"
