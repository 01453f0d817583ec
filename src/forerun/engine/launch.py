"""From the settings as given to the settings as resolved: looking at the checkpoints and the machine."""

import os
import platform
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from forerun.config.facts import DeviceFacts, Facts, ModelFacts
from forerun.config.settings import Settings
from forerun.drafters.registry import plugins
from forerun.engine.memory import free_and_total
from forerun.errors import LaunchError
from forerun.models.checkpoint import Checkpoint
from forerun.models.drafts.recognise import mtp_modules, recognise_draft
from forerun.models.families import overridden, read_architecture
from forerun.models.published import read_scheme
from forerun.runtime.cgroups import apply_cpu_quota
from forerun.runtime.devices import default_kind, open_device
from forerun.runtime.host_memory import check_resource_limits


def gather_facts(given: Mapping[str, Any]) -> Facts:
    """`given` has passed `check_given`."""
    if "model_path" not in given:
        raise LaunchError("No model was given. Name a folder or a hub model with --model-path.")
    check_resource_limits()
    device = _device_facts(given.get("device"), given.get("base_gpu_id", 0))
    download_dir = given.get("download_dir")
    target = Checkpoint.find(given["model_path"], given.get("revision"), download_dir)
    config = target_config(target, given.get("json_model_override_args", {}))
    sizes = read_architecture(config, target.name)
    sizes.check_divides(given.get("tp_size", 1))
    recurrent, scheme = sizes.recurrent_shape, read_scheme(config, target.name)
    tokenizer = Checkpoint.find(given["tokenizer_path"], None, download_dir) if "tokenizer_path" in given else target
    model = ModelFacts(
        architecture=(config.get("architectures") or [config["model_type"]])[0],
        model_type=config["model_type"],
        dtype=config.get("dtype") or config.get("torch_dtype"),
        context_length=sizes.positions,
        vocab_size=sizes.vocabulary,
        weight_bytes=2 * sizes.parameters,
        mtp_modules=mtp_modules(target, config, given.get("load_format") == "dummy"),
        has_tokenizer=tokenizer.has_tokenizer,
        state_bytes=recurrent.state_bytes(torch.bfloat16) if recurrent else 0,
        stored_format=scheme.format if scheme else None,
        kv_token_bytes=sizes.kv_shape.token_bytes(torch.bfloat16),
        has_experts=sizes.mixture is not None,
    )
    draft = None
    if path := given.get("speculative_draft_model_path"):
        dummy = given.get("speculative_draft_load_format", given.get("load_format")) == "dummy"
        checkpoint = Checkpoint.find(path, given.get("speculative_draft_model_revision"), download_dir)
        draft = recognise_draft(checkpoint, given.get("speculative_draft_override_args", {}), dummy)
    return Facts(model, draft, device, dict(os.environ), tuple(plugins()))


def target_config(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> dict[str, Any]:
    return overridden(checkpoint.read_json("config.json"), overrides)


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    name = "generation_config.json"
    return checkpoint.read_json(name) if (checkpoint.folder / name).exists() else {}


def end_tokens(checkpoint: Checkpoint, config: Mapping[str, Any], vocabulary: int) -> list[int]:
    named = [source.get("eos_token_id", []) for source in (config, generation_config(checkpoint))]
    ends = [token for end in named for token in (end if isinstance(end, list) else [end])]
    return sorted({token for token in ends if token in range(vocabulary)})


def tokenizer_files(settings: Settings) -> Checkpoint:
    revision = settings.revision if settings.tokenizer_path == settings.model_path else None
    return Checkpoint.find(settings.tokenizer_path, revision, settings.download_dir)


def _device_facts(kind: str | None, gpu: int) -> DeviceFacts:
    # PyTorch counts the physical cores in the affinity mask, or reads OMP_NUM_THREADS, but ignores CPU quotas.
    cores = apply_cpu_quota(torch.get_num_threads())
    device = open_device(kind or default_kind(), gpu)
    free, total = free_and_total(device)
    if device.type == "cpu":
        return DeviceFacts("cpu", platform.machine(), total, free, cores, True, False)
    module = torch.get_device_module(device)
    name, bfloat16 = module.get_device_name(gpu), module.is_bf16_supported(including_emulation=False)
    if device.type == "npu":
        return DeviceFacts("npu", name, total, free, cores, bfloat16, False)
    triton = bfloat16 and find_spec("triton") is not None  # Both came with Ampere.
    flashinfer, fp8 = find_spec("flashinfer") is not None, module.get_device_capability(gpu) >= (8, 9)
    return DeviceFacts("cuda", name, total, free, cores, bfloat16, triton, flashinfer, fp8)
