"""Made-up machines and checkpoints."""

from dataclasses import replace

from forerun.config.facts import DeviceFacts, DraftFacts, Facts, ModelFacts
from forerun.config.resolve import resolve

GIB = 2**30
CPU = DeviceFacts("cpu", "a CPU", 32 * GIB, 24 * GIB, 6, bfloat16=False, triton=False)
GPU = DeviceFacts("cuda", "a GPU", 80 * GIB, 79 * GIB, 16, bfloat16=True, triton=True, fp8=True)
NPU = DeviceFacts("npu", "an NPU", 64 * GIB, 60 * GIB, 16, bfloat16=True, triton=False)
QWEN = ModelFacts("Qwen3ForCausalLM", "qwen3", "bfloat16", 40960, 151936, 8 * GIB, 0, has_tokenizer=True)


def facts(device=GPU, draft=None, block=None, environment=None, plugins=(), **model):
    return Facts(replace(QWEN, **model), draft and DraftFacts(draft, block), device, environment or {}, plugins)


def resolved(found=None, **given):
    """Keywords may leave out the prefix `speculative_`."""
    found = found or facts()
    short = {"algorithm", "num_steps", "eagle_topk", "num_draft_tokens", "block_size", "draft_window_size", "adaptive"}
    given = {f"speculative_{name}" if name in short else name: value for name, value in given.items()}
    return resolve({"model_path": "m", "speculative_draft_model_path": found.draft and "d"} | given, found)


def settings(found=None, **given):
    return resolved(found, **given).settings
