"""True acceptance without a download: a small target learns Python's own source, and gets a draft of each kind.

    python benchmarks/training_from_scratch.py FOLDER

Each draft is then served on snippets of files that nothing was trained on. The exit status is 1 if any answer differs
from NONE's. The defaults suit a GPU.
"""

import argparse
import json
import random
import sys
import sysconfig
import time
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from training_acceptance import report

from forerun.cli.main import main as forerun

END = "<|end|>"
CONTEXT, PROMPT_CHARACTERS, ANSWER = 256, 240, 128


def source_files(most: int) -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(
        path for path in root.rglob("*.py") if not {"site-packages", "dist-packages"} & {*path.relative_to(root).parts}
    )
    random.Random(0).shuffle(paths)
    texts = (path.read_text("utf-8", errors="replace") for path in paths[:most])
    return [text[:100_000] for text in texts if len(text) > 4 * PROMPT_CHARACTERS]


def snippets(files: list[str], count: int) -> list[str]:
    rng = random.Random(0)
    starts = ((text, rng.randrange(len(text) - PROMPT_CHARACTERS)) for text in rng.choices(files, k=count))
    return [
        text[start : start + PROMPT_CHARACTERS]
        for text, start in starts
        if text[start : start + PROMPT_CHARACTERS].strip()
    ]


def train_target(folder: Path, files: list[str], own: argparse.Namespace) -> transformers.PreTrainedTokenizerFast:
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(files, own.vocabulary, special_tokens=[END], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token=END)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokens = torch.tensor([token for file in core.encode_batch(files) for token in (*file.ids, 0)], device=device)
    config = transformers.LlamaConfig(
        vocab_size=own.vocabulary,
        hidden_size=own.hidden,
        intermediate_size=3 * own.hidden,
        num_hidden_layers=own.layers,
        num_attention_heads=max(own.hidden // 64, 2),
        num_key_value_heads=max(own.hidden // 128, 1),
        max_position_embeddings=2 * CONTEXT,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    start, steps = time.perf_counter(), 0
    while (share := (time.perf_counter() - start) / own.target_seconds) < 1 or not steps:
        steps += 1
        optimizer.param_groups[0]["lr"] = 2e-3 * min(steps / 50, max(1 - share, 0))
        rows = tokens.unfold(0, CONTEXT, 1)[torch.randint(len(tokens) - CONTEXT, (own.sequences,), device=device)]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    print(f"The target took {steps} steps over {len(tokens):,} tokens, to a loss of {loss.item():.2f}\n", flush=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    sizes = {"files": 1500, "vocabulary": 4096, "hidden": 512, "layers": 8, "sequences": 64, "prompts": 4000}
    for name, default in (sizes | {"batch-tokens": 2048, "target-seconds": 20, "draft-seconds": 15}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    own = parser.parse_args()
    files, target, data = source_files(own.files), own.folder / "target", own.folder / "prompts.jsonl"
    unseen, seen = files[: len(files) // 10], files[len(files) // 10 :]
    tokenizer = train_target(target, seen, own)
    data.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in snippets(seen, own.prompts)))
    tasks = {"python": [tokenizer.encode(text) for text in snippets(unseen, 16)]}

    same = True
    for algorithm in "EAGLE3", "DFLASH", "DSPARK":
        flags = {"algorithm": algorithm, "data": data, "output": own.folder / algorithm, "held-out": 16}
        flags |= {"answers": own.folder / "answers.jsonl", "max-new-tokens": ANSWER, "max-total-tokens": 1 << 17}
        flags |= {"minutes": own.draft_seconds / 60, "batch-tokens": own.batch_tokens, "speculative-algorithm": "NONE"}
        if forerun(["train", str(target), "--overwrite", *(f"--{name}={value}" for name, value in flags.items())]):
            return 1
        given = {"model_path": str(target), "speculative_draft_model_path": str(own.folder / algorithm)}
        same &= report(given, tasks, ANSWER, len(tasks["python"]))
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
