"""A finished draft's model card."""

import json
import re
import shlex
from pathlib import Path
from typing import Any


def target_name(model_path: str) -> str:
    """A hub name, or a folder's own name: the path of a machine does not belong in a file that may be published."""
    folder = Path(model_path).expanduser()
    return re.sub(r"[^\w./+-]", "_", folder.resolve().name if folder.is_dir() else model_path)


def model_card(summary: dict[str, Any]) -> str:
    target, recipe, progress = summary["target"], summary["recipe"], summary["progress"]
    base = f"base_model: {json.dumps(target)}\n" if "/" in target else ""
    return f"""---
{base}tags: [speculative-decoding, {recipe["algorithm"].lower()}, forerun]
---

# {recipe["algorithm"]} draft for `{target}`

It guesses that model's next tokens, which speeds up decoding without changing the output. It is of no use alone.

    forerun serve {shlex.quote(target)} --speculative-draft-model-path THIS_FOLDER

| | |
| --- | --- |
| Trained by | `forerun train` {summary["forerun"]} |
| Training | {progress["steps"]:,} steps in {progress["seconds"] / 60:.1f} minutes on {summary["hardware"]} |
| Data | {summary["conversations"]:,} conversations, with {summary["answer_tokens"]:,} answer tokens |
| Layers | {recipe["layers"]}, on the inputs of the target's layers {", ".join(map(str, recipe["taps"]))} |
| Vocabulary | {recipe["draft_vocab_size"]:,} tokens |
| Tokens a step | {summary["tokens_per_step"]:.2f}, the target's own included |

Tokens a step are for a greedy chain of {recipe["guesses"]} guesses, on the target's answers to \
{len(summary["held_out_lines"])} held-out prompts. Text unlike the data will give fewer.
"""
