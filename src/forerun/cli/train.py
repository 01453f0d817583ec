"""`forerun train`: a draft for a model, from prompts."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import MISSING, fields

from forerun.api.logs import start_logging
from forerun.cli.unsupported import reject_model_sampling_defaults, reject_settings
from forerun.config.flags import make_parser, of_kind, parse
from forerun.config.given import check_given
from forerun.config.kinds import SWITCH
from forerun.config.settings import flag
from forerun.errors import LaunchError
from forerun.training.options import Options

_NO_INITIAL_DRAFT = "training cannot continue from an existing draft"
_UNSUPPORTED_SETTINGS = {
    "speculative_draft_model_path": _NO_INITIAL_DRAFT,
    "speculative_draft_model_revision": _NO_INITIAL_DRAFT,
    "speculative_draft_load_format": _NO_INITIAL_DRAFT,
    "speculative_draft_override_args": "set the draft's shape with --layers and --taps",
    "speculative_block_size": "set the draft's block size with --guesses",
    "speculative_token_map": "set the draft's vocabulary with --draft-vocab-size",
    "speculative_draft_window_size": "the draft is trained with full attention",
    "preferred_sampling_params": "set the sampling with --temperature and --max-new-tokens",
    "random_seed": "use --seed",
    "default_sampling_seed": "each completion's seed is derived from its prompt; --seed seeds the training",
    "allow_auto_truncate": "prompts longer than --max-length are skipped",
}
_ALGORITHMS_WITH_DRAFT_FILES = ("STANDALONE", "EAGLE", "EAGLE3", "DFLASH", "DSPARK")


def run(argv: Sequence[str]) -> int:
    given, own = parse(_parser(), argv)
    given, options = check_given(given), _options(own)
    reject_settings(given, "forerun train", _UNSUPPORTED_SETTINGS)
    reject_model_sampling_defaults(given, "forerun train")
    if (algorithm := given.get("speculative_algorithm")) in _ALGORITHMS_WITH_DRAFT_FILES:
        raise LaunchError(
            f"--speculative-algorithm {algorithm} is not supported by forerun train: --algorithm selects what to train."
        )
    start_logging(given, "warning")

    from forerun.training.run import train

    train(given, options)
    return 0


def _options(own: Namespace) -> Options:
    values = {name: value for name, value in vars(own).items() if value is not None}
    for field in fields(Options):
        if field.name not in values and field.default is MISSING:
            raise LaunchError(f"{flag(field.name)} is required. {field.metadata['help']}")
    return Options(**values)


def _parser() -> ArgumentParser:
    parser = make_parser(
        "forerun train",
        "Train a draft for a model. The model answers the prompts, and the draft learns to guess those answers. "
        "What the training flags leave open follows from the model and the time given.",
    )
    group = parser.add_argument_group("Training")
    parser._action_groups.insert(2, parser._action_groups.pop())  # before the model's many settings
    for field in fields(Options):
        kind, text = field.metadata["kind"], field.metadata["help"]
        if kind is SWITCH:
            group.add_argument(flag(field.name), action="store_true", help=text)
        else:
            default = f" Default: {field.default}." if field.default not in (MISSING, None) else ""
            group.add_argument(flag(field.name), **of_kind(kind), help=text + default)
    return parser
