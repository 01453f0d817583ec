"""`forerun check`: whether a draft works with a model, on this machine."""

import random
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from forerun.api.logs import start_logging
from forerun.bench.prompts import SAMPLES, Encoder, Prompt, read_prompts, synthetic_prompts, warm_up_prompts
from forerun.cli.unsupported import reject_model_sampling_defaults, reject_settings
from forerun.config.flags import make_parser, of_kind, parse
from forerun.config.given import check_given
from forerun.config.kinds import integer, number
from forerun.config.settings import Settings
from forerun.errors import LaunchError


def run(argv: Sequence[str]) -> int:
    given, own = parse(_parser(), argv)
    given = check_given(given)
    reason = "set the sampling with --temperature and --max-new-tokens"
    reject_settings(given, "forerun check", {"preferred_sampling_params": reason})
    reject_model_sampling_defaults(given, "forerun check")
    if own.temperature < 0:
        raise LaunchError("--temperature must be at least 0")
    start_logging(given, "error")

    from forerun.check.examination import examine, resolve_pairing
    from forerun.engine.messages import Job, Sampling

    given = {"max_running_requests": 1, **given}
    settings = resolve_pairing(given)
    warm_up, *jobs = (
        Job(index, prompt.ids or [], own.max_new_tokens, Sampling(_choose_seed(settings, index), own.temperature))
        for index, prompt in enumerate(_prompts(own, given))
    )
    return 0 if examine(given, settings, warm_up, jobs, own.try_all) else 1


def _choose_seed(settings: Settings, prompt_index: int) -> int:
    if settings.default_sampling_seed is not None:
        return settings.default_sampling_seed
    if settings.random_seed is not None:
        return random.Random(f"{settings.random_seed} {prompt_index}").getrandbits(63)
    return prompt_index


def _prompts(own: Namespace, given: Mapping[str, Any]) -> list[Prompt]:
    """One to warm up with, and then those to check, from each task in turn."""
    if own.context:
        return synthetic_prompts(1 + own.count, own.context, random.Random(0))
    by_task: dict[str, list[Prompt]] = {}
    for prompt in read_prompts(own.prompts.expanduser()):
        by_task.setdefault(prompt.task, []).append(prompt)
    mixed = [prompt for prompt in chain(*zip_longest(*by_task.values())) if prompt]
    return list(map(Encoder(given).encode, warm_up_prompts(1) + mixed[: own.count]))


def _parser() -> ArgumentParser:
    parser = make_parser(
        "forerun check",
        "Answer a few prompts with and without speculation. Report the speed-up, the draft's acceptance by depth and, "
        "if that is poor, the flag that helps. The exit status is 1 if the tokens differ.",
    )
    group = parser.add_argument_group("Check")
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    either("--prompts", type=Path, default=SAMPLES, metavar="FILE", help="JSON Lines of messages. Default: samples.")
    text = "Prompts of so many random ids, for a model without a tokenizer."
    either("--context", **of_kind(integer(1, 2**20)), help=text)
    add("--count", **of_kind(integer(1, 1024)), default=4, help="The most prompts to use. Default: 4.")
    add("--max-new-tokens", **of_kind(integer(3, 2**20)), default=64, help="Default: 64.")
    add("--temperature", **of_kind(number()), default=0.0, help="Default: 0, which is greedy.")
    add("--try-all", action="store_true", help="Try the usual causes even if acceptance is not poor.")
    return parser
