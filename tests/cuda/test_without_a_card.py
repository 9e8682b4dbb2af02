"""All that can be checked of the CUDA path on a machine without a GPU."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, random_codes, run_python
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from comfy_int8 import BreezeTTS, Speaker
from comfy_int8.models import replay
from comfy_int8.ops import cuda, known_answers, reference
from comfy_int8.ops.loading import library_path

CPU = torch.device("cpu")
FAMILIES = ["direct", "decode", "mma", "wgmma", "float", "weights", "attention"]


@pytest.mark.skipif(not library_path("cuda").is_file(), reason="the CUDA library is not built")
def test_the_cuda_library_loads_without_a_driver_and_has_the_same_operators():
    program = """
import torch
from comfy_int8.ops import cuda
for name in ("linear", "multi_linear", "quantize", "dequantize", "_attention"):
    ours, theirs = (getattr(space, name).default._schema for space in (cuda._native(), torch.ops.int8))
    assert str(ours).replace("_cuda", "") == str(theirs)
with cuda.only_families(["mma"]):
    assert not cuda._test(torch.device("cuda", 0))
"""
    assert "CUDA library cannot be used" in run_python(program, CUDA_VISIBLE_DEVICES="").stderr


class StandIn:
    """The CPU's operators in place of a card's, except that some families give wrong answers."""

    def __init__(self, broken):
        self.broken, self.trial, self.allowed = broken, [], None

    def families(self, _):
        return FAMILIES

    def try_families(self, families):
        self.trial = families

    def allow(self, _, families):
        self.allowed = families

    def __getattr__(self, name):
        def call(*args, **kwargs):
            result = getattr(torch.ops.int8, name)(*args, **kwargs)
            if self.trial[0] in self.broken:
                tree_leaves(result)[-1].view(-1)[-1] += 1
            return result

        return call


@pytest.fixture
def stand_in(monkeypatch):
    def make(*broken):
        native = StandIn(broken)
        monkeypatch.setattr(cuda, "_native", lambda: native)
        monkeypatch.setattr(cuda, "cuda_families", {})
        monkeypatch.setattr(cuda, "cuda_is_wanted", lambda: True)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        return native

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_that_fails_its_known_answers_never_serves(stand_in, caplog, family):
    native, state = stand_in(family), torch.get_rng_state()
    expected = set() if family in cuda.ESSENTIAL else set(FAMILIES) - {family}
    assert [cuda.passed_families(CPU) for _ in range(2)] == [expected] * 2
    assert set(native.allowed or ()) == expected
    assert caplog.text.count("failed its known-answer test") == 1
    assert_same(torch.get_rng_state(), state)


def test_nothing_is_tested_during_a_capture(stand_in, monkeypatch):
    stand_in()
    with monkeypatch.context() as during:
        during.setattr(cuda, "is_capturing", lambda: True)
        assert not cuda.passed_families(CPU)
    assert cuda.passed_families(CPU) == set(FAMILIES)


def test_a_failed_allocation_has_pytorchs_own_type(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA out of memory. Tried to allocate [9] of torch.int8")

    monkeypatch.setattr(cuda, "passed_families", lambda _: {"direct"})
    monkeypatch.setattr(torch.ops.int8_cuda, "linear", SimpleNamespace(default=fail), raising=False)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        cuda.kernel("linear", None)(SimpleNamespace(is_cuda=True, device=None))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fallback_reads_no_value_back(family):
    for name, arguments, keywords, _ in known_answers.cases(family):
        operator = known_answers.definition(name)
        on_meta = operator(
            *tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments), **keywords
        )
        shapes = [
            [t.shape for t in tree_leaves(y)] for y in (on_meta, operator(*arguments, **keywords))
        ]
        assert shapes[0] == shapes[1]


def test_the_fallbacks_gpu_branches_give_the_cpus_answers(monkeypatch, fallback):
    ((_, attention, _, _),) = known_answers.cases("attention")
    linear = (torch.randn(5, 512), random_codes(9, 512), torch.rand(9, 4) / 1e3, None, 256)
    expected = (
        fallback._attention(*attention),
        fallback.linear(*linear),
        fallback.dequantize(*linear[1:3], 256),
    )
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(reference, "_rotation_matrices", {})
    actual = (
        fallback._attention(*attention),
        fallback.linear(*linear),
        fallback.dequantize(*linear[1:3], 256),
    )
    assert reference._rotation_matrices
    # The linear layer may round one code the other way.
    for result, wanted, tolerance in zip(actual, expected, (1e-5, 5e-3, 1e-6), strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=tolerance)


class SimulatedGraph(TorchDispatchMode):
    """Like a CUDA graph: a capture changes nothing and reads nothing back, and a replay repeats the
    same calls on the same memory, with the numbers that Python gave at the time."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(
            word in str(func) for word in ("item", "scalar_dense", "nonzero", "rand", "lift_fresh")
        )
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for spec, value in zip(func._schema.arguments, args, strict=False):
            if spec.alias_info and spec.alias_info.is_write:
                self.undo += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = func(*args, **kwargs)
        self.calls.append((func, args, kwargs, result))
        return result

    def __exit__(self, *details):
        super().__exit__(*details)
        with torch.inference_mode():
            for tensor, before in reversed(self.undo):
                tensor.copy_(before)

    @torch.inference_mode()
    def replay(self):
        SimulatedGraph.replays += 1
        for func, args, kwargs, result in self.calls:
            for old, new in zip(
                tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return None


@pytest.fixture
def with_graphs(monkeypatch):
    def switch_on():
        create = replay.Replay.__init__
        monkeypatch.setattr(
            replay.Replay, "__init__", lambda self, _: create(self, torch.device("cuda"))
        )
        monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
        monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        SimulatedGraph.replays = 0

    return switch_on


def test_replayed_frames_equal_eager_ones_through_refills_and_moves(tiny_breeze, with_graphs):
    tts = BreezeTTS.load(tiny_breeze, "cpu")
    cast = {"A": Speaker(), "B": Speaker(None, "Low.", 3)}
    options = {"speakers": cast, "max_frames": 14, "top_k": 30, "top_p": 0.9, "batch_size": 2}
    script = "A: One.\nB: Two.\nA: Three.\nA: Four.\nB: Five."
    expected = tts.speak(script, **options).codes

    def move_away_and_back(done, _):
        if 20 <= done < 24:
            old = [weight.data for weight in tts.network.parameters()]
            tts.network._apply(torch.clone)
            for weight in old:
                weight.zero_()  # what a stale graph would now read

    with_graphs()
    assert_same(tts.speak(script, progress=move_away_and_back, **options).codes, expected)
    assert SimulatedGraph.replays > 20
