"""What a user asks of a training run, beyond the target's settings. The command line is made from these fields."""

# ruff: noqa: RUF009 (`_option` makes a field)

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.config.kinds import PATH, SWITCH, Kind, choice, integer, number
from forerun.config.settings import MAX_DRAFT_DEPTH

_FILE = Kind("a path", "PATH", lambda value: Path(PATH(value)).expanduser())
_ALGORITHM = Kind(
    "one of EAGLE3, DFLASH, DSPARK", "NAME", lambda value: choice("eagle3", "dflash", "dspark")(value).upper()
)
_TEMPERATURE = Kind("a number from 0 up", "T", lambda value: number()(value) and number(0)(value))
_LAYERS = Kind(
    "layer numbers from 1 up, such as 2,15,27",
    "N,N,...",
    lambda value: tuple(map(integer(1), str(value).strip("[] ").split(","))),
)


def _option(kind: Kind, help: str, **default: Any) -> Any:
    return field(metadata={"kind": kind, "help": help}, **default)


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Path = _option(_FILE, "JSON Lines or a JSON list, with `messages`, `conversations` or `prompt` in each row.")
    output: Path = _option(_FILE, "The draft's folder. A run that was stopped resumes from it.")
    algorithm: str = _option(_ALGORITHM, "EAGLE3, DFLASH or DSPARK.", default="EAGLE3")
    minutes: float = _option(number(0), "How long to train, once the answers exist.", default=30.0)
    steps: int | None = _option(integer(0), "Train for so many steps, however long they take.", default=None)
    overwrite: bool = _option(SWITCH, "Replace a finished draft, or the state of a different run.", default=False)
    dry_run: bool = _option(SWITCH, "Check the data, state the needs, and stop.", default=False)
    save_every: float = _option(number(0), "Seconds between saves of the training state.", default=60.0)
    seed: int = _option(integer(0, 2**32), "Of the first weights, and of the order of the data.", default=0)

    limit: int | None = _option(integer(2), "Use only the first so many rows.", default=None)
    held_out: int = _option(integer(1), "The most prompts that are kept for measuring.", default=48)
    max_length: int = _option(integer(4), "The most tokens of a conversation.", default=2048)
    answers: Path | None = _option(
        _FILE,
        "The file of the target's completions; runs may share it. Default: in ~/.local/state/forerun/answers.",
        default=None,
    )
    max_new_tokens: int = _option(integer(2), "The most tokens of an answer that the target writes.", default=512)
    temperature: float = _option(_TEMPERATURE, "Of the answers that are trained on; 0 is greedy.", default=0.0)
    regenerate: bool = _option(SWITCH, "Have the target rewrite each conversation's last answer.", default=False)

    # Where these are None, the recipe chooses.
    layers: int | None = _option(integer(1, 64), "Layers of a DFLASH or DSPARK draft.", default=None)
    guesses: int | None = _option(integer(1, MAX_DRAFT_DEPTH), "How far ahead the draft learns to guess.", default=None)
    taps: tuple[int, ...] | None = _option(_LAYERS, "The target's layers whose inputs the draft reads.", default=None)
    draft_vocab_size: int | None = _option(integer(2), "Tokens that an EAGLE3 draft can guess.", default=None)
    batch_tokens: int | None = _option(integer(1), "Answer tokens in a step, on each device.", default=None)
    reuse: int | None = _option(integer(1, 1024), "Steps that each pass of the target feeds.", default=None)
    learning_rate: float | None = _option(number(0, 1), "At its peak.", default=None)
