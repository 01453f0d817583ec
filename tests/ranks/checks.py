"""What must hold of any set of ranks. Processes are slow to start, so one launch goes through many of these."""

import contextlib
import multiprocessing
import random

import psutil
import pytest
import torch

from forerun import Engine
from forerun.errors import EngineError
from tests.api.scripted import eventually
from tests.engine.driving import SMALL
from tests.server.launch import ended
from tests.tiny import VOCABULARY

# In fp32 the order of a sum is all that tells one rank from several.
EXACT = SMALL | {"device": "cpu", "dtype": "float32", "max_running_requests": 4}

_RANDOM = random.Random(0)
PROMPTS = [[_RANDOM.randrange(VOCABULARY) for _ in range(length)] * 2 for length in (1, 9, 20, 70, 33, 5)]
# Held to a few tokens, an answer repeats itself, so that guesses are often right.
FEW = {"logit_bias": dict.fromkeys((3, 4, 5), 20.0)}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, **FEW},
    {"temperature": 0.3, **FEW},
    {"temperature": 1.0, "top_k": 4},
    {"temperature": 0.8, "top_p": 0.4, "presence_penalty": 0.6},
    {"temperature": 0, "logit_bias": {9: 30.0}},
]
SCORED = {"return_logprob": True, "top_logprobs_num": 3}


def params(**more):
    return [{"max_new_tokens": 24, "ignore_eos": True, "sampling_seed": 7, **each, **more} for each in SAMPLINGS]


def bits(replies):
    return [(reply["output_ids"], reply["meta_info"]["output_top_logprobs"]) for reply in replies]


def prompt_logprobs(generate):
    """Of every prompt token and of some fixed tokens at each position, which no choice of token can sway."""
    options = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": [0, 100, 200]}
    replies = generate(input_ids=PROMPTS, sampling_params={"max_new_tokens": 1}, **options)
    infos = [reply["meta_info"] for reply in replies]
    rows = [
        [own, *watched]
        for info in infos
        for own, watched in zip(info["input_token_logprobs"][1:], info["input_token_ids_logprobs"][1:], strict=True)
    ]
    return torch.tensor([[entry[0] for entry in row] for row in rows])


def one_rank(folder):
    """Best run before the ranks start, or each of them would compile the kernels."""
    with Engine(folder, **EXACT, speculative_algorithm="NONE") as engine:
        greedy = engine.generate(input_ids=PROMPTS, sampling_params=params(temperature=0))
        return prompt_logprobs(engine.generate), [reply["output_ids"] for reply in greedy]


def check_close(generate, expected):
    logprobs, tokens = expected
    torch.testing.assert_close(prompt_logprobs(generate), logprobs, atol=2e-4, rtol=0)
    greedy = generate(input_ids=PROMPTS, sampling_params=params(temperature=0))
    assert [reply["output_ids"] for reply in greedy] == tokens


def check_same_tokens(generate, *drafters):
    """Plainly and alone, and then with speculation and together. Each of `drafters` must have guessed right."""
    plain = [
        generate(input_ids=prompt, sampling_params=each, cache_salt="plain", **SCORED)
        for prompt, each in zip(PROMPTS, params(speculative=False), strict=True)
    ]
    replies = generate(input_ids=PROMPTS, sampling_params=params(), **SCORED)
    assert bits(replies) == bits(plain)
    assert set(drafters) <= {name for reply in replies for name in reply["meta_info"]["spec_correct_drafts_by_drafter"]}


def check_listens_only_on(processes, address):
    sockets = [found for process in processes for found in process.net_connections("inet")]
    assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {address}


def check_forked_child_is_isolated(engine, *calls):
    """In a forked child, `generate` and each of `calls` must raise, and `shutdown` must not affect the parent."""

    def generate():
        return engine.generate(input_ids=[1], sampling_params={"max_new_tokens": 1})

    def run_child():
        for call in generate, *calls:
            with pytest.raises(EngineError, match="after fork"):
                call()
        engine.shutdown()  # the finalizer that also runs at interpreter exit

    child = multiprocessing.get_context("fork").Process(target=run_child)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert generate()["output_ids"]


@contextlib.contextmanager
def engine_and_ranks(folder, **settings):
    """No rank may outlive the engine."""
    before = set(psutil.Process().children())
    with Engine(folder, **EXACT | settings) as engine:
        ranks = sorted(set(psutil.Process().children()) - before, key=lambda rank: (rank.create_time(), rank.pid))
        assert len(ranks) == settings["tp_size"]
        check_forked_child_is_isolated(engine)
        yield engine, ranks
    assert all(map(ended, ranks))


def check_a_lost_rank_fails_requests(engine, ranks, mishap, message):
    long = {"max_new_tokens": 400, "ignore_eos": True, "n": 16}
    stream = engine.generate(input_ids=[1], sampling_params=long, stream=True)
    next(stream)
    mishap()
    with pytest.raises(EngineError, match=message):
        list(stream)
    with pytest.raises(EngineError, match=message):
        engine.generate(input_ids=[1])
    eventually(lambda: all(map(ended, ranks)))
