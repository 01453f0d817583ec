"""The steps of a check, and what they print. The target is loaded twice, one copy after the other."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from forerun.check import causes
from forerun.check.replay import Replay, Score
from forerun.check.runs import Run, answer
from forerun.config.resolve import resolve
from forerun.config.settings import Settings
from forerun.drafters.contract import Needs, Setup
from forerun.engine.core import Core
from forerun.engine.launch import gather_facts
from forerun.engine.messages import Job
from forerun.errors import LaunchError

_REPLAYED = ("STANDALONE", "SELF", "EAGLE", "EAGLE3", "NEXTN", "DFLASH", "DSPARK")


class _Learned(NamedTuple):
    """What outlives the engine: its target, but neither its KV pool nor its draft."""

    name: str
    setup: Setup
    needs: Needs


def resolve_pairing(given: Mapping[str, Any]) -> Settings:
    resolved = resolve(given, gather_facts(given))
    if not resolved.settings.speculative_drafters:
        raise LaunchError("--speculative-algorithm NONE leaves nothing to check.")
    if resolved.settings.speculative_simulate_acc_len is not None:
        raise LaunchError(
            "Simulated acceptance makes up its tokens, so it cannot be checked. "
            "Leave out --speculative-simulate-acc-len and SGLANG_SIMULATE_ACC_LEN."
        )
    for warning in resolved.warnings:
        _say(f"warning: {warning}")
    return resolved.settings


def examine(given: Mapping[str, Any], settings: Settings, warm_up: Job, jobs: Sequence[Job], try_all: bool) -> bool:
    """Returns whether the tokens are those of plain decoding."""
    _say(f"Checking {' + '.join(settings.speculative_drafters)} on {settings.device} with {len(jobs)} prompts.")
    # Speculation goes first, so that a draft which cannot load fails at once.
    speculative, learned = _speculate(given, warm_up, jobs)
    if learned:
        _judge_draft(learned, jobs, speculative, try_all)
        del learned
        gc.collect()  # so that the target is never held twice
    with closing(Core({**given, "speculative_algorithm": "NONE"})) as core:
        plain = answer(core, warm_up, jobs)

    _show_speed(plain, speculative)
    if difference := speculative.first_difference(plain):
        _say(f"\nDIFFERENT TOKENS: answer {difference[0] + 1} leaves plain decoding's at token {difference[1] + 1}.")
        exact = settings.kernel_backend != "torch"
        _say("That is a bug in Forerun." if exact else "The torch kernels promise only the same distribution.")
        return False
    _say(f"\nSame tokens: all {sum(map(len, plain.answers))} equal plain decoding's.")
    return True


def _speculate(given: Mapping[str, Any], warm_up: Job, jobs: Sequence[Job]) -> tuple[Run, _Learned | None]:
    with closing(Core(given)) as core:
        return answer(core, warm_up, jobs), _learned_drafter(core)


def _learned_drafter(core: Core) -> _Learned | None:
    lineup = core.launcher.verifier.speculator.lineup
    pairs = zip(lineup.names, lineup.drafters, strict=True)
    return next((_Learned(name, it.setup, it.needs) for name, it in pairs if name in _REPLAYED), None)


def _judge_draft(learned: _Learned, jobs: Sequence[Job], run: Run, try_all: bool) -> None:
    name, setup, needs = learned
    remedies = list(causes.remedies(name, setup.draft, needs.taps))
    taps = {*needs.taps, *(tap for remedy in remedies for tap in remedy.overrides.get("taps", ()))}
    replay = Replay(setup, jobs, run.answers, taps)
    first = replay.score(name, {})
    if not first.rates:
        _say(f"\nThe answers are too short to judge the {name} drafter.")
        return
    _show_acceptance(name, first)
    poor = causes.is_poor(first)
    if poor or (try_all and remedies):
        _say("\nAcceptance is poor." if poor else "\nAcceptance is sound.")
        _look_for_cause(name, setup.settings, replay, first, remedies)


def _look_for_cause(
    name: str, settings: Settings, replay: Replay, first: Score, remedies: Sequence[causes.Remedy]
) -> None:
    def score(chosen: Sequence[causes.Remedy]) -> Score:
        result = replay.score(name, causes.changed_settings(settings, chosen))
        _say(f"  {result.tokens_per_step:5.2f} tokens a step with {' and '.join(remedy.words for remedy in chosen)}")
        return result

    best = causes.search(first, remedies, score)
    if best.remedies:
        _say(
            f"With {' and '.join(remedy.words for remedy in best.remedies)}, a step gives "
            f"{best.score.tokens_per_step:.2f} tokens instead of {first.tokens_per_step:.2f}. Launch with:\n\n"
            f"  {causes.as_flags(causes.changed_settings(settings, best.remedies))}"
        )
    elif remedies:
        _say("None of the usual causes helps.")
    if causes.is_poor(best.score):
        _say("The draft may be for another model or chat template, or weak on this kind of text.")
        if settings.speculative_draft_model_quantization == "int4":
            _say("Its 4-bit weights cost acceptance too: try --speculative-draft-model-quantization int8.")


def _show_acceptance(name: str, score: Score) -> None:
    _say(f"\nThe first choices of {name}, where those before them were right:\n  depth  tried  right")
    for depth, rate in enumerate(score.rates):
        _say(f"  {depth + 1:5}  {score.tried[depth]:5}  {rate:5.0%}")
    _say(f"As a chain, it gives {score.tokens_per_step:.2f} tokens a step, the target's own included.")


def _show_speed(plain: Run, speculative: Run) -> None:
    tokens = speculative.sources.total()
    guessed = [f"{count / tokens:.0%} from {name}" for name, count in speculative.sources.most_common() if name]
    _say(
        "\nDecoding one request at a time, as launched:\n"
        f"  plain        {plain.tokens_per_second:8.1f} tokens/s\n"
        f"  speculative  {speculative.tokens_per_second:8.1f} tokens/s: "
        f"{', '.join([f'{tokens / speculative.steps:.2f} tokens a step', *guessed])}\n"
        f"  speed-up     {speculative.tokens_per_second / plain.tokens_per_second:8.2f}x"
    )


def _say(text: str) -> None:
    print(text, flush=True)
