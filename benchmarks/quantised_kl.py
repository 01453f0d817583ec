"""How far quantised targets are from their bf16 selves, beside llama.cpp's on the same tokens.

    python benchmarks/quantised_kl.py HuggingFaceTB/SmolLM2-1.7B-Instruct prompts.jsonl \\
        --llama-perplexity llama-perplexity --gguf 1.7B-bf16.gguf 1.7B-q8_0.gguf 1.7B-q4_0.gguf

The prompts are shuffled, joined and cut into chunks. As in llama-perplexity, the second half of each chunk is scored.
"""

import argparse
import gc
import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

import numpy
import torch
from transformers import AutoTokenizer

from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import load_target
from forerun.models.families import read_architecture
from forerun.models.weights import Loader, open_weights
from forerun.ops.backends import load_backend
from forerun.ops.cpu.backend import CpuOps
from forerun.ops.quantize import in_format, quantize, widen
from forerun.ops.records import FP8, FP8_LARGEST, Entries, Shape
from forerun.runtime.layout import Layout
from forerun.runtime.tables import make_tables

CHUNK = 512
SCORED = slice(CHUNK // 2, CHUNK - 1)
DTYPE = torch.bfloat16
VARIANTS = ("int8", "int4", "fp8", "fp8-kv")


class LikeGpu(CpuOps):
    """The GPU's rounding of weights, rows and KV, in the CPU's full-precision kernels."""

    def __init__(self, rounds_kv):
        super().__init__(torch.device("cpu"), DTYPE)
        self._rounds_kv, self._fp8 = rounds_kv, set()

    def pack(self, weight, bias, role, format, fine=False):
        matrix = super().pack(in_format(weight, format, fine, DTYPE), bias, role, "full")
        if format == "fp8":
            self._fp8.add(matrix.weight.data_ptr())
        return matrix

    def linear(self, x, matrix):
        return super().linear(widen(quantize(x, "fp8"), DTYPE) if matrix.weight.data_ptr() in self._fp8 else x, matrix)

    def rope_store(self, qkv, rotary, kv, batch):
        query = super().rope_store(qkv, rotary, kv, batch)
        if self._rounds_kv:
            kv.copy_(kv.clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8))
        return query


@torch.no_grad()
def logprobs(checkpoint, chunks, variant, device, like_gpu):
    """Yields [scored tokens, V] for each chunk."""
    gc.collect()  # the last variant's weights
    kernels = "triton" if device.type == "cuda" else "numba"
    ops = LikeGpu(variant == "fp8-kv") if like_gpu else load_backend(kernels, kernels, device, DTYPE)[0]
    sizes = read_architecture(checkpoint.read_json("config.json"), checkpoint.name)
    format = "full" if variant == "fp8-kv" else variant
    model = load_target(Loader(ops, open_weights(checkpoint, "auto", ops), format, fine=True), sizes, CHUNK)
    kv_dtype = FP8 if variant == "fp8-kv" and not like_gpu else DTYPE
    cache = model.cache_of(sizes.kv_shape.allocate(CHUNK + 1, ops, kv_dtype), model.recurrent_cache(2, 1, 0))
    tables = make_tables(2, CHUNK, 1, device)
    tables.slots[1] = torch.arange(1, CHUNK + 1)
    entries = Entries(*torch.tensor([[1], [CHUNK]], dtype=torch.int32, device=device))
    shape = Shape(0, 1, 1, 1, CHUNK, CHUNK, 1, ops.context_bucket(CHUNK))
    for chunk in chunks:
        cache.clear(1)
        tables.tokens[1] = chunk
        layout = Layout(ops.lay_out(tables, entries, tables.length, shape, None), shape, tables.slots)
        yield ops.linear(model.forward(layout, cache)[0][SCORED], model.head).log_softmax(1)


def show(name, kl, error, same_top):
    print(f"{name:<32} KL {kl:.5f} ± {error:.5f}   same top token {same_top:.1f}%", flush=True)


def measure_llama(program, files, text, chunks, threads):
    """Returns the chunks as llama.cpp tokenised them."""
    with tempfile.TemporaryDirectory() as folder:
        source, base = Path(folder, "text.txt"), Path(folder, "base.bin")
        source.write_text(text, "utf-8")
        common = ["--ctx-size", CHUNK, "--chunks", chunks, "--threads", threads, "--kl-divergence-base", base]

        def run(file, *more):
            command = [str(word) for word in (program, "--model", file, "--batch-size", CHUNK, *common, *more)]
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout.decode()

        run(files[0], "--file", source)
        for file in files[1:]:
            said = run(file, "--kl-divergence")
            kl, top = (re.search(rf"{key}:\s*(\S+) ±\s*(\S+)", said) for key in (r"Mean\s+KLD", "Same top p"))
            show(f"llama.cpp {file.stem}", float(kl[1]), float(kl[2]), float(top[1]))
        # After a magic word of 8 bytes, the chunk's length, the vocabulary's size and the count of chunks.
        return torch.from_numpy(numpy.fromfile(base, numpy.int32, chunks * CHUNK, offset=20))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="JSON Lines of messages")
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=VARIANTS[:2], help="with --device's kernels")
    parser.add_argument("--like-gpu", nargs="*", choices=VARIANTS, default=(), help="simulated on the CPU")
    parser.add_argument("--llama-perplexity", metavar="PROGRAM")
    parser.add_argument("--gguf", nargs="+", type=Path, help="the bf16 file, and then quantised ones")
    args = parser.parse_args()
    if (args.device.type == "cpu" and {"fp8", "fp8-kv"} & set(args.variants)) or (
        args.device.type != "cpu" and args.like_gpu
    ):
        parser.error("on the CPU, FP8 is for --like-gpu, and that flag is for the CPU")
    if bool(args.llama_perplexity) != bool(args.gguf):
        parser.error("--llama-perplexity and --gguf go together")

    lines = [line for line in args.prompts.read_text("utf-8-sig").split("\n") if line.strip()]
    random.Random(0).shuffle(lines)
    text = "\n\n".join(message["content"] for line in lines for message in json.loads(line)["messages"])
    checkpoint = Checkpoint.find(args.model)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(checkpoint.folder).encode(text, verbose=False))
    if len(tokens) < max(args.chunks, 2) * CHUNK:
        parser.error(f"{args.prompts} has only {len(tokens)} tokens")
    if args.gguf:
        tokens = measure_llama(args.llama_perplexity, args.gguf, text, args.chunks, torch.get_num_threads())
    chunks = tokens[: args.chunks * CHUNK].view(-1, CHUNK)

    exact = list(logprobs(checkpoint, chunks, "full", args.device, False))
    for variant, like_gpu in [(name, False) for name in args.variants] + [(name, True) for name in args.like_gpu]:
        kl, same = [], []
        for expected, got in zip(exact, logprobs(checkpoint, chunks, variant, args.device, like_gpu), strict=True):
            kl.append((expected.exp() * (expected - got)).sum(1))
            same.append(expected.argmax(1) == got.argmax(1))
        kl, name = torch.cat(kl), f"forerun {variant}" + ", like a GPU" * like_gpu
        show(name, kl.mean(), kl.std() / len(kl) ** 0.5, 100 * torch.cat(same).float().mean())


if __name__ == "__main__":
    main()
