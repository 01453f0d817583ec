"""What speculation costs when no guess is right: the given flags against NONE, on random token ids.

    python benchmarks/nothing_accepted.py MODEL [settings] --streams 1 16 256

A large bias toward random tokens, each of which a penalty then retires, decides the text. Drafters see neither, so
they stay as confident as ever and are always wrong.
"""

import random
import sys
import time
from statistics import median

from forerun import Engine
from forerun.config.flags import make_parser, parse


def wave(engine: Engine, seed: int, streams: int, context: int, tokens: int) -> tuple[float, float]:
    """Seconds for all answers, prefill included, and their tokens per step."""
    rng, vocabulary = random.Random(seed), range(100, 10000)
    prompts = [rng.choices(vocabulary, k=context) for _ in range(streams)]
    bias = {str(token): 99 + rng.random() for token in rng.sample(vocabulary, 2 * tokens)}
    rules = {"logit_bias": bias, "repetition_penalty": 2, "frequency_penalty": 2, "presence_penalty": 2}
    engine.flush_cache()
    start = time.perf_counter()
    replies = engine.generate(input_ids=prompts, sampling_params={"max_new_tokens": tokens, "temperature": 0, **rules})
    steps = sum(reply["meta_info"].get("spec_verify_ct", tokens - 1) for reply in replies)
    return time.perf_counter() - start, streams * (tokens - 1) / steps


def main() -> None:
    parser = make_parser("nothing_accepted.py", __doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    given, own = parse(parser, sys.argv[1:])
    given.setdefault("max_total_tokens", max(own.streams) * (own.context + own.tokens + 128))
    plain = {name: value for name, value in given.items() if not name.startswith("speculative_")}
    with Engine(**plain, speculative_algorithm="NONE") as off, Engine(**given) as on:
        for streams in own.streams:
            # The first round is not counted: it records graphs.
            sizes = streams, own.context, own.tokens
            rounds = [(wave(off, seed, *sizes), wave(on, seed, *sizes)) for seed in range(own.rounds + 1)]
            first, *ratios = (without[0] / with_[0] for without, with_ in rounds)
            print(
                f"{streams:4} streams: {median(ratios):.3f}x of NONE (first round {first:.3f}x), "
                f"{rounds[-1][1][1]:.3f} tokens per step, NONE {streams * own.tokens / rounds[-1][0][0]:.0f} tokens/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
