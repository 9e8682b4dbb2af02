import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import av
import pytest
import soundfile
import torch
from helpers import assert_same, run_python
from random_decoders import surface
from safetensors.torch import save_file

import comfy_int8
from comfy_int8.speech.audio_files import audio_writer

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="these use fork and resource limits"
)

# Past this size a write fails, as on a full disk, or with the signal's default action kills the process.
LIMITED = """
import resource, signal, sys
from comfy_int8.cli import main
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.{})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("name", ["out.safetensors", "out.ply", "out.wav", "out.flac"])
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(
    tiny_sam3d, tiny_same_s, tmp_path, name, killed
):
    latent, folder = tmp_path / "latent.safetensors", tmp_path / "мои файлы"
    save_file(
        {"latent": torch.randn(1, 256, 2)}
        | dict(zip(("coords", "feats"), surface(99), strict=True)),
        latent,
    )
    folder.mkdir()
    (folder / name).write_text("the old file")
    words = ["decode", tiny_sam3d if "ply" in name else tiny_same_s, latent]
    words = ["quantize", "--overwrite", tiny_sam3d] if "safetensors" in name else words
    program = LIMITED.format("SIG_DFL" if killed else "SIG_IGN")
    done = subprocess.run(
        [sys.executable, "-c", program, *words, folder / name], capture_output=True, text=True
    )
    assert done.returncode == (-signal.SIGXFSZ if killed else 1), done.stderr
    assert (folder / name).read_text() == "the old file"
    others = [file.suffix for file in folder.iterdir() if file.name != name]
    assert others == [".partial"] * killed
    assert killed or name in done.stderr.splitlines()[-1]


def speaking(tiny_breeze, output):
    words = ["speak", tiny_breeze, "One more sentence. " * 2000, "--max-chars", "20", "-o", output]
    return [*words, "--max-frames", "2", "--top-k", "5", "--batch-size", "2"]


@pytest.mark.parametrize("name", ["book.wav", "book.flac"])
def test_a_full_disk_keeps_the_speech_so_far(tiny_breeze, tmp_path, name):
    program = LIMITED.format("SIG_IGN").replace("5000", "60_000")
    command = [sys.executable, "-c", program, *speaking(tiny_breeze, tmp_path / name)]
    done = subprocess.run(command, capture_output=True, text=True)
    (kept,) = tmp_path.iterdir()
    assert (done.returncode, kept.stem) == (1, "book-unfinished-1"), done.stderr
    assert "Traceback" not in done.stderr
    with av.open(kept) as file:
        assert sum(frame.samples for frame in islice(file.decode(), 4)) > 4000


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_the_speech_so_far_in_sight(tiny_breeze, tmp_path, name):
    kept, number = tmp_path / "book-unfinished-1.wav", getattr(signal, name)
    command = [sys.executable, "-m", "comfy_int8", *speaking(tiny_breeze, tmp_path / "book.wav")]
    with subprocess.Popen(
        command,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (kept.exists() and kept.stat().st_size > 50_000):
            time.sleep(0.02)
        process.send_signal(number)
    assert process.returncode == (-number if name == "SIGKILL" else 128 + number)
    assert list(tmp_path.iterdir()) == [kept]
    assert len(soundfile.read(kept)[0]) > 24_000


def test_a_wav_past_4_gib_is_whole(tmp_path):
    path, block = tmp_path / "long.wav", torch.zeros(1 << 22)
    with path.open("w+b") as file, audio_writer(file, path, 192_000, 1) as write:
        for i in range(513):
            write(block)
            if i % 16 == 0:  # the silence so far then takes no room on the disk
                hole = ["--offset", "4096", "--length", str(path.stat().st_size - 4096)]
                subprocess.run(["fallocate", "--punch-hole", *hole, path], check=True)
        write(torch.full((9,), 0.5))
    assert soundfile.info(path).frames == 513 * len(block) + 9
    assert soundfile.read(path, start=-10)[0].tolist() == [0] + [0.5] * 9


def test_children_of_a_process_that_has_used_its_threads():
    program = """
import multiprocessing, numpy, torch, comfy_int8
torch.set_num_threads(2)
x, weight = torch.randn(200, 512), torch.ops.int8.quantize(torch.randn(512, 512), 256)
expected = torch.ops.int8.linear(x, *weight, None, 256).numpy()
def check():
    assert numpy.array_equal(torch.ops.int8.linear(x, *weight, None, 256).numpy(), expected)
children = [multiprocessing.get_context("fork").Process(target=check, daemon=True) for _ in range(2)]
[child.start() for child in children]
[child.join(20) for child in children]
assert [child.exitcode for child in children] == [0, 0]
check()
"""
    run_python(program)


def test_the_models_from_several_threads_at_once(tiny_sam3d, tiny_same_s, tts):
    splats = comfy_int8.Sam3dGaussianDecoder.load(tiny_sam3d, "cpu", "int8")
    audio = comfy_int8.SameSDecoder.load(tiny_same_s, "cpu", "int8")
    voxels, latent = surface(2000), torch.randn(1, 256, 30)
    jobs = [
        lambda: splats.decode(*voxels).sh,
        lambda: audio.decode(latent),
        lambda: tts.speak("Hello.", max_frames=3).waveform,
    ]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: job(), jobs * 4))
    assert_same(results, [job() for job in jobs] * 4)
