"""Telling from a draft's files which method it serves."""

from collections.abc import Mapping
from typing import Any

from forerun.config.facts import DraftFacts
from forerun.errors import LaunchError
from forerun.models.checkpoint import Checkpoint
from forerun.models.drafts.config import DraftConfig
from forerun.models.weights import StoredWeights, short_name

_SPECULATORS = {"eagle3": "EAGLE3", "dflash": "DFLASH", "dflash2": "DFLASH", "dspark": "DSPARK"}
_TELLTALES = {"midlayer.hidden_norm.weight": "EAGLE3", "layers.0.hidden_norm.weight": "EAGLE3", "fc.weight": "EAGLE"}
_MTP_TELLTALES = ("mtp.fc.weight", "mtp_layers.0.input_proj.weight")


def mtp_modules(target: Checkpoint, config: Mapping[str, Any], dummy: bool) -> int:
    """A fine-tune that transformers has saved keeps their count in its config, but none of their tensors."""
    count = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers") or 0
    if not count or dummy:
        return count
    indexed = {short_name(name) for name in target.indexed_tensors()}  # an index spares the download
    has = indexed.__contains__ if indexed else StoredWeights(target).has
    return count if any(map(has, _MTP_TELLTALES)) else 0


def recognise_draft(checkpoint: Checkpoint, overrides: Mapping[str, Any], dummy: bool) -> DraftFacts:
    config = DraftConfig.read(checkpoint, overrides)
    algorithm = named_algorithm(config)
    # An EAGLE config can look just like a small model's.
    if algorithm is None and dummy:
        algorithm = "EAGLE" if config.get("num_hidden_layers") == 1 else "STANDALONE"
    elif algorithm is None:
        weights = StoredWeights(checkpoint)
        algorithm = next((method for name, method in _TELLTALES.items() if weights.has(name)), "STANDALONE")
    if algorithm not in ("DFLASH", "DSPARK"):
        return DraftFacts(algorithm, None)
    block = config.get("block_size")
    if block:
        # A trainer's block counts the draft's rows. Ours counts the guesses, and for DFlash the root too.
        guesses = block - (not predicts_next(config, algorithm))
        if not guesses:
            raise LaunchError(
                f"The config of the draft {config.owner} has a block_size of 1, which holds no draft token."
            )
        block = guesses + (algorithm == "DFLASH")
    return DraftFacts(algorithm, block)


def named_algorithm(config: DraftConfig) -> str | None:
    if config.from_speculators:
        return _SPECULATORS[config.raw["speculators_model_type"]]
    name = " ".join(config.get("architectures", []))
    if "DSpark" in name or config.get("markov_rank"):
        return "DSPARK"
    if "DFlash" in name or "dflash_config" in config.raw:
        return "DFLASH"
    if "Eagle3" in name or config.raw.keys() & {"draft_vocab_size", "target_hidden_size", "ttt_length"}:
        return "EAGLE3"
    return "EAGLE" if "Eagle" in name else None


def predicts_next(config: DraftConfig, algorithm: str) -> bool:
    """Whether a block's row j gives the token after its position, and not the token at it."""
    return bool(config.get("sample_from_anchor", algorithm == "DSPARK"))
