"""The pump's commands and events as lines of JSON, for the pipes to a core's process and the sockets between ranks.

New weights follow their line as safetensors. Nothing is pickled.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from forerun.api.pump import Message
from forerun.engine.messages import Job, Ready, Sampling, Update
from forerun.errors import RequestError

_LENGTH_BYTES = 8


def pieces(message: Message) -> Iterator[bytes]:
    """What to write. Tensors go one at a time, so that there is never a copy of them all."""
    match message:
        case "update", (call, (Mapping() as tensors, version)):
            from safetensors.torch import save  # a server's own process has no PyTorch

            yield encode(("update", (call, (len(tensors), version))))
            for name, tensor in tensors.items():
                stored = save({name: tensor.detach().to("cpu", copy=True).contiguous()})
                yield len(stored).to_bytes(_LENGTH_BYTES)
                yield stored
        case _:
            yield encode(message)


def messages(source: BinaryIO) -> Iterator[Message]:
    """Until the source ends, which may be in the middle of one."""
    while (line := source.readline()).endswith(b"\n"):
        match message := decode(line):
            case "update", (call, (int() as count, version)):
                from safetensors.torch import load

                tensors: dict[str, Any] = {}
                for _ in range(count):
                    length = int.from_bytes(source.read(_LENGTH_BYTES))
                    if not 0 < length == len(stored := source.read(length)):
                        return
                    tensors |= load(stored)
                yield "update", (call, (tensors, version))
            case _:
                yield message


def check_sendable(tensors: Mapping[Any, Any]) -> None:
    import torch

    kinds = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not name.isprintable() or name == "__metadata__":
            raise RequestError(f"The model has no tensor {name!r}.")
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not plain or tensor.dtype not in kinds or tensor.is_meta or tensor.layout != torch.strided:
            raise RequestError(f"{name} must be a dense floating-point tensor.")


def encode(message: Message) -> bytes:
    kind, body = message
    if kind == "submit":
        body = [body[0], *itertools.starmap(_abridged, itertools.pairwise(body))]
    elif kind == "updates":
        body = [tuple(vars(update).values()) for update in body]  # Each step sends these, so they go without names.
    return json.dumps((kind, body), default=vars, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Message:
    kind, body = json.loads(line)
    if kind == "updates":
        body = [_update(values) for values in body]
    elif kind == "submit":
        body = _jobs(body)
    elif kind == "ready":
        body = Ready(**body)
    return kind, body


def _update(values: list[Any]) -> Update:
    update = Update(*values)
    for rows in (update.top_logprobs, update.prompt_top_logprobs):
        for row in rows or ():
            row[:] = [(token, logprob) for token, logprob in row]
    return update


def _abridged(before: Job, job: Job) -> dict[str, Any]:
    """A request's jobs share their long values, so null, or for a grammar true, stands for that of the job before."""
    shared_bias = job.sampling.logit_bias is before.sampling.logit_bias
    return vars(job) | {
        "prompt": None if job.prompt is before.prompt else job.prompt,
        "grammar": True if job.grammar and job.grammar is before.grammar else job.grammar,
        "sampling": vars(job.sampling) | {"logit_bias": None} if shared_bias else job.sampling,
    }


def _jobs(records: list[dict[str, Any]]) -> list[Job]:
    jobs: list[Job] = []
    for fields in records:
        pairs = fields["sampling"]["logit_bias"]
        bias = jobs[-1].sampling.logit_bias if pairs is None else [tuple(pair) for pair in pairs]
        fields["sampling"] = Sampling(**fields["sampling"] | {"logit_bias": bias})
        fields["prompt"] = fields["prompt"] or jobs[-1].prompt
        if fields["grammar"] is True:
            fields["grammar"] = jobs[-1].grammar
        jobs.append(Job(**fields))
    return jobs
