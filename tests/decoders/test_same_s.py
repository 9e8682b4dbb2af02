import numpy as np
import plain_decoders
import pytest
import soundfile
import torch
from helpers import assert_same, snr
from random_decoders import RESAMPLER, folded_mapping, same_s_weights, write_cpu_amx
from safetensors.torch import load_file, save_file

from comfy_int8 import CheckpointError, SameSDecoder
from comfy_int8.checkpoint import open_checkpoint
from comfy_int8.cli import main
from comfy_int8.models.same_s.files import same_s_decoder

PREFIX = "pretransform.model."


def decode(path, latent, precision="stored", **options):
    return SameSDecoder.load(path, "cpu", precision).decode(latent, **options)


def quantize(source, *options):
    destination = source.with_name("ours.safetensors")
    assert main(["quantize", str(source), str(destination), *options]) == 0
    return destination


@pytest.mark.parametrize("case", ["batch", "odd", "long"])
def test_upstream_vectors(shared, native, case):
    folder = shared / "golden/same-s-tiny"
    latent = load_file(folder / "inputs.safetensors")[f"{case}.latent"]
    outputs = load_file(folder / "outputs.safetensors")
    for file, precision, reference, gate in (
        ("model.safetensors", "stored", "audio", 100),
        ("model.safetensors", "int8", "audio", 32),
        ("same_s_decoder_int8_weights.bin", "float", "audio_dequant", 100),
        ("same_s_decoder_int8_weights.bin", "stored", "audio_dequant", 34),
        ("same_s_decoder_int8_weights_manifest.txt", "stored", "audio", 32),
    ):
        expected = outputs[f"{case}.{reference}"][..., : 4096 * latent.shape[2]]
        assert snr(decode(folder / file, latent, precision), expected) >= gate


def test_the_real_manifest_loads(shared, tmp_path):
    blob = write_cpu_amx(same_s_weights(), tmp_path / "weights.bin")
    real = shared / "data/same_s_decoder_int8_weights_manifest.txt"
    assert (tmp_path / "weights_manifest.txt").read_text().split() == real.read_text().split()
    assert decode(blob.parent, torch.randn(1, 256, 1)).shape == (1, 2, 4096)


@pytest.mark.parametrize(("width", "blocks", "frames"), [(64, 1, 1), (192, 3, 7), (128, 12, 4)])
def test_other_sizes_match_plain_pytorch(tmp_path, width, blocks, frames):
    weights, latent = same_s_weights(width, blocks), torch.randn(2, 256, frames)
    save_file(weights, tmp_path / "float.safetensors")
    expected = plain_decoders.same_s({name: t.double() for name, t in weights.items()}, latent)
    assert snr(decode(tmp_path / "float.safetensors", latent), expected) >= 100


@pytest.mark.parametrize("frames", [1, 2, 3, 8, 13])
@pytest.mark.parametrize("precision", ["stored", "int8"])
def test_tiles_change_no_sample(tiny_same_s, frames, precision):
    latent = torch.randn(2, 256, frames)
    whole = decode(tiny_same_s, latent, precision, tile_frames=100)
    for tile_frames in (2, 4, 6):
        calls = []
        tiled = decode(
            tiny_same_s,
            latent,
            precision,
            tile_frames=tile_frames,
            progress=lambda *c, to=calls: to.append(c),
        )
        assert_same(tiled, whole)
        assert calls == sorted(calls)
        assert calls[-1] == (2 * frames, 2 * frames)


@pytest.mark.parametrize("form", ["prefixed", "folded", "npz", "ckpt"])
def test_float_forms(tiny_same_s, tmp_path, form):
    weights, latent = load_file(tiny_same_s), torch.randn(1, 256, 2)
    path = tmp_path / f"model.{form if form in ('npz', 'ckpt') else 'safetensors'}"
    if form == "prefixed":
        weights |= {"encoder.layers.0.weight": torch.ones(64, 64), "bottleneck.bias": torch.ones(0)}
        save_file({PREFIX + name: tensor for name, tensor in weights.items()}, path)
    elif form == "folded":
        kept = {name: t for name, t in weights.items() if "mapping.weight" not in name}
        save_file(kept | {RESAMPLER + "mapping.weight": folded_mapping(weights)}, path)
    elif form == "npz":
        named = {
            n: e.load() for n, e in same_s_decoder(open_checkpoint(tiny_same_s)).entries.items()
        }
        np.savez(path, **named | {"mapping.weight": folded_mapping(weights)})
    else:
        torch.save(
            {"state_dict": weights, "epoch": 3, "callbacks": {"best": torch.tensor(1.0)}}, path
        )
    expected = decode(tiny_same_s, latent)
    torch.testing.assert_close(decode(path, latent), expected)
    ours = quantize(path)
    assert snr(decode(ours, latent), expected) >= 32
    assert len(open_checkpoint(ours).int8_layers()) == 2 * 4 + 2
    assert not any("encoder" in name or "decoder" in name for name in load_file(ours))


def test_codes_are_carried_over(tiny_same_s, tmp_path):
    weights, latent = load_file(tiny_same_s), torch.randn(1, 256, 3)
    blob = write_cpu_amx(weights, tmp_path / "w.bin")
    ours = quantize(blob)
    codes, _ = torch.ops.int8.quantize(
        weights[RESAMPLER + "transformers.1.self_attn.to_out.weight"]
    )
    assert_same(load_file(ours)["blocks.1.attn.to_out.weight"], codes)
    assert_same(decode(ours, latent), decode(blob, latent))
    assert snr(decode(blob, latent), decode(tiny_same_s, latent)) >= 32


def test_a_whole_model_keeps_its_float_autoencoder_for_comfyui(tiny_same_s, tmp_path):
    autoencoder = {PREFIX + name: t for name, t in load_file(tiny_same_s).items()}
    diffusion = "model.model.transformer.layers.0.ff.weight"
    save_file(autoencoder | {diffusion: torch.randn(8, 64)}, tmp_path / "all.safetensors")
    ours, latent = quantize(tmp_path / "all.safetensors"), torch.randn(1, 256, 2)
    written = load_file(ours)
    assert written[diffusion].dtype == torch.int8
    assert_same({name: written[name] for name in autoencoder}, autoencoder)
    assert_same(decode(ours, latent), decode(tiny_same_s, latent, "int8"))


def test_same_l_is_named(tiny_same_s, tmp_path):
    weights = load_file(tiny_same_s)
    weights[RESAMPLER + "mapping.weight_v"] = torch.ones(512, 128, 1)
    save_file(weights, tmp_path / "l.safetensors")
    (tmp_path / "l_manifest.txt").write_text("map.q i8 0 4 2 2\n")
    for name in ("l.safetensors", "l_manifest.txt"):
        with pytest.raises(CheckpointError, match="this is SAME-L"):
            SameSDecoder.load(tmp_path / name)


def test_a_manifest_saved_on_windows(tiny_same_s, tmp_path):
    blob, latent = write_cpu_amx(load_file(tiny_same_s), tmp_path / "w.bin"), torch.randn(1, 256, 2)
    expected, manifest = decode(blob, latent), tmp_path / "w_manifest.txt"
    manifest.write_text(manifest.read_text().replace(" ", "\t") + "\n", "utf-8-sig", newline="\r\n")
    assert_same(decode(blob, latent), expected)


@pytest.mark.parametrize(
    ("latent", "message"),
    [
        (torch.zeros(1, 64, 4), r"must be \[batch, 256, frames\], got \[1, 64, 4\]"),
        (torch.zeros(1, 256, 0), "must be"),
        (torch.full((1, 256, 2), float("inf")), "NaN or infinity"),
        (torch.zeros(1).expand(1, 256, 10**9), "at most"),
    ],
)
def test_bad_latents(tiny_same_s, latent, message):
    with pytest.raises(ValueError, match=message):
        decode(tiny_same_s, latent)


@pytest.mark.parametrize("gain", [0.01, 1])
@pytest.mark.parametrize("kind", ["latent", "npy", "pt"])
def test_the_command_lowers_only_what_would_clip(tiny_same_s, tmp_path, gain, kind):
    weights, latent = load_file(tiny_same_s), torch.randn(1, 256, 3)
    weights[RESAMPLER + "mapping.weight_g"] *= gain
    files = [tmp_path / name for name in ("model.safetensors", f"in.{kind}", "out.wav")]
    save_file(weights, files[0])
    {
        "latent": lambda: save_file(
            {"latent_tensor": latent, "latent_format_version_0": torch.tensor([])}, files[1]
        ),
        "npy": lambda: np.save(files[1], latent[0].numpy()),
        "pt": lambda: torch.save(latent, files[1]),
    }[kind]()
    assert main(["decode", *map(str, files)]) == 0
    audio = decode(files[0], latent)[0]
    assert (audio.abs().max() > 1) == (gain == 1)
    samples, rate = soundfile.read(files[2], dtype="float32")
    assert rate == 44100
    expected = audio * 0.977 / audio.abs().max() if gain == 1 else audio
    torch.testing.assert_close(torch.from_numpy(samples).T, expected, rtol=0, atol=2**-14)


def test_no_pattern_reaches_the_autoencoder_of_a_whole_model(tiny_same_s, tmp_path):
    autoencoder = {PREFIX + name: t for name, t in load_file(tiny_same_s).items()}
    save_file(autoencoder | {"model.0.ff.weight": torch.randn(8, 64)}, tmp_path / "all.safetensors")
    layers = open_checkpoint(
        quantize(tmp_path / "all.safetensors", "--include", "ff")
    ).int8_layers()
    assert {name.partition(".")[0] for name in layers} == {"model", "blocks"}
