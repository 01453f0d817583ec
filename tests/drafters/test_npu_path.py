"""What `--device npu` runs: the torch kernels and the `ascend` sampler, overlapped and in graphs.

It runs on an NPU or on CUDA where there is one, and always on the CPU with tapes for graphs.
"""

from contextlib import closing

import pytest
import torch

from forerun.engine.warmup import Warmup
from forerun.runtime.devices import default_kind
from tests import tiny
from tests.drafters import layouts
from tests.drafters.taped import NoHostValues, Tape, tape_graphs
from tests.drafters.test_proposals import JOBS, OPENING
from tests.drafters.watching import EXACT, alone, assert_as_the_reference, watch
from tests.engine.driving import job, start, together

PATH = {"kernel_backend": "torch", "sampling_backend": "ascend", "disable_overlap_schedule": False}
FILTERED = job(3, OPENING[:9], 10, temperature=0.9, top_k=40, top_p=0.9, min_p=0.01, frequency_penalty=0.5)


@pytest.mark.parametrize("kind", sorted({"cpu", default_kind()}))
def test_every_depth_of_eagle3_sees_its_own_lengths_in_replayed_graphs(target, pair, truth, monkeypatch, kind):
    jobs, pairing = [*JOBS[1:], FILTERED], pair(layouts.eagle3)
    expected = truth(jobs)
    if kind == "cpu":
        tape_graphs(monkeypatch)
    with closing(start(target, kind, **alone(pairing, 2, **PATH, **EXACT))) as core:
        graphs, replays = core.launcher.graphs, []
        run = graphs.run

        def counted(key, size, work):
            replays.append(key in graphs._graphs)
            return run(key, size, work)

        monkeypatch.setattr(graphs, "run", counted)
        proposals = watch(core, "EAGLE3")
        for answer, right in zip(together(core, jobs), expected, strict=True):
            assert answer.tokens == right.tokens and answer.logprobs == pytest.approx(right.logprobs, abs=1e-3)
    assert sum(replays) > len(replays) / 2
    assert_as_the_reference(proposals, pairing, 2)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3"])
def test_other_kinds_of_layer_read_nothing_on_the_host(tmp_path, monkeypatch, family):
    model, tapes = tiny.save_model(tmp_path, family), tape_graphs(monkeypatch)
    monkeypatch.setattr(Warmup, "compile", lambda *_: None)
    shape = {"speculative_num_steps": 2, "speculative_eagle_topk": 1, "speculative_adaptive": False}
    with closing(start(tmp_path, "cpu", speculative_algorithm="SELF", **shape, **PATH, **EXACT)) as core:
        (answer,) = together(core, [job(0, OPENING, 7)])
    expected = model(torch.tensor([OPENING + answer.tokens[:-1]])).logits[0, -7:].argmax(1)
    assert (answer.tokens, answer.runs) == (expected.tolist(), [3, 3])
    assert any(tape.plays for tape in tapes)


@pytest.mark.parametrize("read", [int, bool, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0]])
def test_a_tape_refuses_host_reads(read):
    with torch.inference_mode(), pytest.raises(AssertionError), NoHostValues(), Tape():
        read(torch.ones(1))
