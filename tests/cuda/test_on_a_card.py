"""What needs a GPU, beyond the operators' own tests, which also run on one."""

import pytest
import torch
from helpers import assert_same, random_codes, relative_error, run_python

from comfy_int8 import BreezeTTS, backends
from comfy_int8.models.replay import Replay
from comfy_int8.ops import cuda

pytestmark = pytest.mark.skipif("cuda" not in backends(), reason="needs a GPU and the CUDA library")

OPTIONS = {"instruction": "Low.", "max_frames": 12, "top_k": 5, "repetition_penalty": 1}


def layer(n=1024, k=1024):
    return random_codes(n, k).cuda(), torch.rand(n, 1, device="cuda") / 3000


def test_every_family_passes_its_known_answers():
    passed = cuda.passed_families(torch.device("cuda", 0))
    assert passed == set(torch.ops.int8_cuda.families(0))


@pytest.mark.parametrize("m", [1, 16, 300])
def test_a_chain_on_a_side_stream_and_in_a_graph(m):
    x, weight = torch.randn(m, 1024, device="cuda"), layer()

    def chain(x, weight):
        for _ in range(20):
            x = torch.ops.int8.linear(x, *weight, None, 256)
        return x

    expected = chain(x.cpu(), [tensor.cpu() for tensor in weight])
    chain(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)  # work on any other stream would read the zeros
        late.copy_(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            y = chain(late, weight)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same(y.cpu(), expected)
    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        y = chain(static, weight)
    static.copy_(x)
    graph.replay()
    assert_same(y.cpu(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_serves_and_the_current_one_stays():
    x, weight = torch.randn(40, 1024, device="cuda:0"), layer()
    y = torch.ops.int8.linear(*(tensor.to("cuda:1") for tensor in (x, *weight)))
    assert torch.cuda.current_device() == 0
    assert_same(y.cpu(), torch.ops.int8.linear(x, *weight).cpu())


def test_running_out_of_memory_is_survived():
    x, weight = torch.randn(1, 64, device="cuda"), layer(4096, 64)
    expected = torch.ops.int8.linear(x, *weight)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ops.int8.linear(x.expand(1 << 28, 64), *weight)
    assert_same(torch.ops.int8.linear(x, *weight), expected)


@pytest.mark.parametrize("file", ["model.safetensors", "model-int8-convrot.safetensors"])
def test_breeze_is_near_the_cpu(tiny_breeze, file):
    results = []
    for device in ("cpu", "cuda"):
        tts = BreezeTTS.load(tiny_breeze / file, device)
        state = tts.network.advance(tts.network.embed_segment((2, 9, 300, 301))[None], None, 0)
        results.append((state.cpu(), tts.decoder(torch.arange(64).view(4, 16) % 40)))
    assert relative_error(results[1][0], results[0][0]) < (0.06 if "int8" in file else 1e-4)
    assert relative_error(results[1][1], results[0][1]) < 1e-4


def test_graphs_survive_repeats_interruption_and_moves(tiny_breeze, monkeypatch):
    tts = BreezeTTS.load(tiny_breeze, "cuda")
    with monkeypatch.context() as eager:
        eager.setattr(Replay, "__call__", lambda _, key, step: step())
        expected = tts.speak("Hello.", **OPTIONS).codes
    state = torch.cuda.get_rng_state()

    def interrupt(done, _):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tts.speak("Hello.", progress=interrupt, **OPTIONS)
    for progress in (None, None, lambda done, _: done == 6 and tts.cpu().cuda()):
        assert_same(tts.speak("Hello.", progress=progress, **OPTIONS).codes, expected)
    assert_same(torch.cuda.get_rng_state(), state)


def test_the_same_codes_at_any_batch_size(tiny_breeze):
    tts, options = (
        BreezeTTS.load(tiny_breeze, "cuda"),
        OPTIONS | {"max_frames": 45, "max_chars": 12},
    )
    text = "One piece. A second. The third. Four. Fifth one."
    assert_same(*(tts.speak(text, batch_size=size, **options).codes for size in (1, 4)))


def test_the_fallback_replays_graphs_too(tiny_breeze):
    program = f"""
import torch, comfy_int8
from comfy_int8.models.replay import Replay
tts = comfy_int8.BreezeTTS.load({str(tiny_breeze)!r}, "cuda")
replayed = tts.speak("Hello.", **{OPTIONS}).codes
Replay.__call__ = lambda _, key, step: step()
print(comfy_int8.backends(), torch.equal(tts.speak("Hello.", **{OPTIONS}).codes, replayed))
"""
    assert run_python(program, COMFY_INT8_BACKEND="torch").stdout.strip() == "['torch'] True"
