"""What every kind of installation must be able to do: `main_job.py native|fallback [PACK_FOLDER]`."""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path += [str(Path(__file__).parents[2] / "benchmarks")]
sys.path[:0] = [str(Path(pack) / "python") for pack in sys.argv[2:]]


def main():
    import plain_decoders
    from random_breeze import write_folder
    from random_decoders import sam3d_weights, same_s_weights, surface

    import comfy_int8
    from comfy_int8.cli import main as command

    assert not Path(comfy_int8.__file__).is_relative_to(Path(__file__).parents[2] / "python")
    assert (comfy_int8.backends()[0] != "torch") == (sys.argv[1] == "native"), comfy_int8.diagnose()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(" 模型 é", ignore_cleanup_errors=True) as name:
        folder = Path(name)

        def run(*words):
            assert command([str(word) for word in words]) == 0

        weights, latent = same_s_weights(128, 2), torch.randn(1, 256, 5)
        save_file(weights, folder / "audio.safetensors")
        run("quantize", folder / "audio.safetensors", folder / "int8.safetensors")
        audio = comfy_int8.SameSDecoder.load(folder / "int8.safetensors").decode(latent)
        expected = plain_decoders.same_s(weights, latent)
        assert (audio - expected).norm() < 0.025 * expected.norm()

        torch.save(sam3d_weights(128, 2), folder / "3d.ckpt")
        torch.save(dict(zip(("coords", "feats"), surface(300), strict=True)), folder / "slat.pt")
        run(
            "decode",
            folder / "3d.ckpt",
            folder / "slat.pt",
            folder / "a.ply",
            "--precision",
            "int8",
        )
        assert (folder / "a.ply").stat().st_size > 300 * 4 * 68

        breeze = write_folder(folder, full=False)
        run(
            "speak",
            breeze,
            "Hello.",
            "--precision",
            "int8",
            "--max-frames",
            "3",
            "-o",
            folder / "a.wav",
        )
        assert (folder / "a.wav").stat().st_size > 1920 * 2
        run("doctor")


main()
