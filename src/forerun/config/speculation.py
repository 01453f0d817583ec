"""The passes for speculation: which drafters run, at what precision, and the bounds of their trees."""

from forerun.config.given import suggest
from forerun.config.passes import WEIGHT_SIZES, budget_bytes, rank_weight_bytes, weight_format
from forerun.config.settings import MAX_DRAFT_DEPTH, MAX_DRAFT_TOKENS, OPTIONS, flag
from forerun.config.view import Choice, Choices, View
from forerun.errors import LaunchError

ALGORITHM, DRAFTERS, DRAFT_PATH = "speculative_algorithm", "speculative_drafters", "speculative_draft_model_path"
STEPS, TOPK, TOKENS = "speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"
BLOCK, WINDOW = "speculative_block_size", "speculative_draft_window_size"
SIMULATED_LENGTH = "speculative_simulate_acc_len"

_EAGLES = ("EAGLE", "EAGLE3", "NEXTN")
_BUILT_IN = ("AUTO", "NONE", "NGRAM", "SELF", "STANDALONE", *_EAGLES, "DFLASH", "DSPARK")
_DEFAULT_BLOCK = {"DFLASH": 16, "DSPARK": 7}
_ROWS_BEYOND_BLOCK = {"DFLASH": 0, "DSPARK": 1}  # DFlash's block counts the root, and DSpark's does not
_COMFORTABLE = 0.8  # the most of the memory budget that weights may take before KV runs short


def drafters(view: View) -> Choices:
    algorithm, draft = view[ALGORITHM], view.facts.draft
    plugins = {name.upper(): name for name in view.facts.plugin_drafters}
    if algorithm == "AUTO":
        return {DRAFTERS: _automatic(view)}
    if algorithm == "NONE":
        unused = {DRAFT_PATH: Choice(None, "NONE uses no draft", warn=True)} if view[DRAFT_PATH] else {}
        return {DRAFTERS: Choice((), "speculation is off"), **unused}
    if algorithm in _BUILT_IN:
        own_path = view[DRAFT_PATH] in (None, view["model_path"])
        if algorithm in ("EAGLE", "NEXTN") and own_path and view.facts.model.mtp_modules:
            return _only("NEXTN", "the target has MTP modules")
        if algorithm in _EAGLES and draft and draft.algorithm in _EAGLES and draft.algorithm != algorithm:
            return _only(draft.algorithm, f"the draft's files are {draft.algorithm}'s", warn=algorithm != "NEXTN")
        _check_draft(view)
    elif algorithm not in plugins:
        known = (*_BUILT_IN, *plugins)
        raise LaunchError(
            f"{flag(ALGORITHM)} {algorithm!r} is not one of {', '.join(known)}{suggest(algorithm, known)}"
        )
    return {DRAFTERS: Choice((algorithm if algorithm in _BUILT_IN else plugins[algorithm],), "the algorithm alone")}


def _only(algorithm: str, reason: str, *, warn: bool = False) -> Choices:
    return {ALGORITHM: Choice(algorithm, reason, warn), DRAFTERS: Choice((algorithm,), "the algorithm alone")}


def _check_draft(view: View) -> None:
    algorithm, draft = view[ALGORITHM], view.facts.draft
    if draft is None and algorithm == "NEXTN":
        raise LaunchError(f"{flag(ALGORITHM)} NEXTN needs MTP modules, and the target has none")
    if draft is None and algorithm not in ("NGRAM", "SELF"):
        raise LaunchError(f"{flag(ALGORITHM)} {algorithm} needs {flag(DRAFT_PATH)}")
    if draft is not None and draft.algorithm != algorithm:
        raise LaunchError(
            f"{flag(ALGORITHM)} is {algorithm}, but {view[DRAFT_PATH]!r} holds a {draft.algorithm} draft; "
            "leave one of the two flags out"
        )


def _automatic(view: View) -> Choice:
    model, draft = view.facts.model, view.facts.draft
    if draft:
        return Choice(("NGRAM", draft.algorithm), "lookup, and the draft as recognised from its files")
    if model.mtp_modules:
        return Choice(("NGRAM", "NEXTN"), "lookup, and the target's own MTP modules")
    if view["device"] == "npu":
        return Choice(("NGRAM",), "lookup alone: with the torch kernels a 4-bit copy of the target is no faster")
    if weight_format(view) == "int4" or (weight_format(view) != "full" and view["device"] != "cpu"):
        return Choice(("NGRAM",), "lookup alone: a 4-bit copy would be little faster than this target")
    copy = model.weight_bytes * WEIGHT_SIZES["int4"] / view["tp_size"]
    if rank_weight_bytes(view) + copy <= _COMFORTABLE * budget_bytes(view):
        return Choice(("NGRAM", "SELF"), "lookup, and a 4-bit copy of the target, which fits")
    return Choice(("NGRAM",), "lookup alone: a 4-bit copy of the target would crowd out the KV pool")


def draft_weights(view: View) -> Choices:
    if "SELF" in view[DRAFTERS]:
        precision, reason = "int4", "SELF must be much cheaper than the target"
    elif view["kernel_backend"] == "torch":
        precision, reason = "unquant", "the torch kernels gain nothing from smaller weights"
    elif "STANDALONE" in view[DRAFTERS] and view["device"] == "cpu":
        precision, reason = "int4", "on a CPU a whole model's pass gains more time than it loses guesses"
    else:
        precision, reason = "int8", "half the bytes to read, and only the target must be exact"
    return view.fill("speculative_draft_model_quantization", precision, reason) | view.fill(
        "speculative_draft_load_format", view["load_format"], "as the target"
    )


def multi_layer(view: View) -> Choices:
    if not view["enable_multi_layer_eagle"]:
        return {}
    if "NEXTN" not in view[DRAFTERS]:
        return {"enable_multi_layer_eagle": Choice(False, "no MTP modules draft", warn=True)}
    modules = view.facts.model.mtp_modules
    if (view[STEPS] or 0) > modules:
        raise LaunchError(f"{flag(STEPS)} is {view[STEPS]}, but multi-layer EAGLE has only {modules} modules to run")
    return view.fill(STEPS, modules, "a step for each MTP module")


def block(view: View) -> Choices:
    method = next((name for name in view[DRAFTERS] if name in _DEFAULT_BLOCK), None)
    if method is None:
        return {} if view[BLOCK] is None else {BLOCK: Choice(None, "no block drafter runs", warn=True)}
    extra = _ROWS_BEYOND_BLOCK[method]
    largest = MAX_DRAFT_DEPTH + 1 - extra
    own = view.facts.draft.block_size if view.facts.draft else None
    chain_rows = view[TOKENS] if view[ALGORITHM] == method and view[TOPK] in (None, 1) else None
    if view[BLOCK] is not None:
        size, reason = view[BLOCK], ""
    elif chain_rows and (method == "DFLASH" or not own):
        size, reason = chain_rows - extra, f"follows {flag(TOKENS)}"
    elif own:
        size, reason = min(own, largest), "the draft's own" if own <= largest else "the deepest that is verified"
    else:
        size, reason = _DEFAULT_BLOCK[method], f"SGLang's default for {method}"
    if not 2 - extra <= size <= largest:
        raise LaunchError(f"a {method} block ({flag(BLOCK)}) must be from {2 - extra} to {largest}, not {size}")
    if chain_rows not in (None, size + extra):
        raise LaunchError(
            f"a {method} block of {size} is a chain of {size + extra} rows, but {flag(TOKENS)} is {chain_rows}; "
            f"change {flag(BLOCK)}, or ask for a tree with {flag(TOPK)}"
        )
    if view[WINDOW] is not None and view[WINDOW] < size + extra:
        raise LaunchError(f"{flag(WINDOW)} must be at least the block's {size + extra} rows, not {view[WINDOW]}")
    return view.fill(BLOCK, size, reason)


def shape(view: View) -> Choices:
    algorithm = view[ALGORITHM]
    steps, topk, tokens = view[STEPS], view[TOPK], view[TOKENS]
    if algorithm == "NONE":
        values, reason = (0, 1, 1), "without speculation a step has one row"
    elif algorithm == "NGRAM":
        topk, tokens = topk or 10, tokens or 12
        values, reason = (steps or min(max(tokens // topk, 1), MAX_DRAFT_DEPTH), topk, tokens), "SGLang's NGRAM shape"
    elif algorithm in _DEFAULT_BLOCK:
        rows, topk = view[BLOCK] + _ROWS_BEYOND_BLOCK[algorithm], topk or 1
        values, reason = (1, topk, tokens or (rows if topk == 1 else 2 * rows)), "a block is drafted in one pass"
    elif algorithm == "STANDALONE" or algorithm in _EAGLES:
        values = _complete(steps, topk, tokens, default=(3, 1, 8))
        reason = "a chain has a row for each step, and the root" if values[1] == 1 else "completes the given shape"
        reason = reason if steps or topk or tokens else f"SGLang's {algorithm} shape"
    else:
        # Lookup fills rows that a neural chain leaves over, so only a lone drafter ties its rows to its steps.
        alone = algorithm != "AUTO"
        values = _complete(steps, topk, tokens, (7, 4, 32)) if alone else (steps or 7, topk or 4, tokens or 32)
        reason = "a wide bound, within which the planner chooses"
    return {
        name: Choice(value, reason, warn=view[name] is not None)
        for name, value in zip((STEPS, TOPK, TOKENS), values, strict=True)
        if view[name] != value
    }


def _complete(
    steps: int | None, topk: int | None, tokens: int | None, default: tuple[int, int, int]
) -> tuple[int, int, int]:
    """Fill the gaps in a level-by-level drafter's shape. The default's tokens are those of a tree."""
    if topk is None:
        too_many_for_a_chain = tokens is not None and tokens > (steps or MAX_DRAFT_DEPTH) + 1
        topk = 4 if too_many_for_a_chain else default[1]
    if topk == 1:
        steps = steps or (min(tokens - 1, MAX_DRAFT_DEPTH) if tokens else default[0])
        return steps, 1, steps + 1
    steps = steps or min(default[0], (tokens or MAX_DRAFT_TOKENS) - 1)
    return steps, topk, tokens or min(max(default[2], steps + topk), MAX_DRAFT_TOKENS)


def simulation_environment(view: View) -> Choices:
    choices: Choices = {}
    for part in ("len", "method", "token_mode"):
        name, variable = f"speculative_simulate_acc_{part}", f"SGLANG_SIMULATE_ACC_{part.upper()}"
        if text := view.facts.environment.get(variable, "").strip():
            try:
                choices |= view.fill(name, OPTIONS[name].kind(text), f"from {variable}")
            except ValueError as error:
                raise LaunchError(f"{variable} {error}") from None
    return choices


def simulation(view: View) -> Choices:
    length = view[SIMULATED_LENGTH]
    if length is None:
        return {}
    if length <= 0:
        return {SIMULATED_LENGTH: Choice(None, "only a positive length turns simulation on")}
    if not view[DRAFTERS]:
        return {SIMULATED_LENGTH: Choice(None, "there is no speculation to simulate", warn=True)}
    return {
        SIMULATED_LENGTH: Choice(max(length, 1.0), "acceptance is simulated, so the output is false", warn=True),
        "speculative_adaptive": Choice(False, "simulation pins the full shape"),
    }
