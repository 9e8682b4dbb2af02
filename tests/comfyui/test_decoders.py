"""The decoders' example workflows, and a long mixed queue, in a real ComfyUI."""

import json
import random

import numpy as np
import psutil
import pytest
import soundfile
import torch
from helpers import ROOT, snr
from PIL import Image
from random_decoders import sam3d_weights, surface
from safetensors.torch import save_file
from workflows import as_prompt, failure, node, speaking

from comfy_int8 import SameSDecoder


def example(name):
    return as_prompt(json.loads((ROOT / "example_workflows" / f"{name}.json").read_bytes()))


def inputs_of(workflow, kind):
    return next(item["inputs"] for item in workflow.values() if item["class_type"] == kind)


def decoding_audio(latent):
    """The audio example, with a saved latent in place of its sampler."""
    workflow = example("Stable Audio 3 decode")
    kept = ("Int8SameSLoader", "Int8SameSDecode", "SaveAudioAdvanced")
    workflow = {key: item for key, item in workflow.items() if item["class_type"] in kept}
    inputs_of(workflow, "Int8SameSLoader")["weights"] = "vae/same-s-int8-convrot.safetensors"
    inputs_of(workflow, "Int8SameSDecode")["samples"] = ["latent", 0]
    return workflow | {"latent": node("LoadLatent", latent=latent)}


def saved(outputs, kind):
    return next(output[kind][0] for output in outputs.values() if kind in output)


def save_latent(path, latent):
    save_file({"latent_tensor": latent, "latent_format_version_0": torch.tensor([])}, path)


@pytest.mark.parametrize("frames", [1, 7])
def test_the_audio_example_is_as_loud_as_vae_decode_audio(server, tiny_same_s, frames):
    latent = torch.randn(1, 256, frames)
    save_latent(server.base / "input/audio.latent", latent)
    file = saved(server.run(decoding_audio("audio.latent")), "audio")
    samples, rate = soundfile.read(
        server.base / "output" / file["subfolder"] / file["filename"], dtype="float32"
    )
    audio = SameSDecoder.load(tiny_same_s, "cpu", "int8").decode(latent)[0]
    assert (rate, 5 * audio.std() > 1) == (44100, True)
    assert snr(torch.from_numpy(samples).T, (audio / (5 * audio.std())).clamp(-1, 1)) > 70


@pytest.mark.parametrize("posed", [False, True])
def test_the_3d_example_stands_a_cone_on_its_base_or_where_its_pose_says(server, posed):
    weights = sam3d_weights(64, 1)
    weights["out_layer.weight"].zero_()
    weights["out_layer.bias"] = torch.tensor(
        [0.0] * 12 + [1.0] * 12 + [1.5] * 12 + [0.0] * 16 + [8.0] * 4
    )
    torch.save(weights, server.base / "models/sam3dobjects/opaque.ckpt")
    grid = torch.cartesian_prod(*[torch.arange(64)] * 3)
    cone = grid[((grid[:, :2] - 31.5).norm(dim=1) - (63 - grid[:, 2]) / 3).abs() < 0.6]
    latent = {"coords": cone, "feats": torch.zeros(len(cone), 8)}
    if posed:  # with its tip at the bottom of the photograph
        pose = {"rotation": [1.0, -1, 0, 0], "translation": [0.0, 0, 3], "scale": [2.0] * 3}
        latent["stage1_data"] = {name: torch.tensor([row]) for name, row in pose.items()}
    torch.save(latent, server.base / "input/slat.pt")
    workflow = example("SAM 3D decode")
    inputs_of(workflow, "Int8Sam3dLoader")["weights"] = "opaque.ckpt"
    inputs_of(workflow, "RenderSplat").update(width=128, height=128)
    inputs_of(workflow, "SplatToMesh")["resolution"] = 64
    outputs = server.run(workflow)
    file = saved(outputs, "images")
    lit = np.asarray(Image.open(server.base / file["type"] / file["filename"]).convert("L")) > 100
    widths = lit.sum(1)[lit.any(1)][:: -1 if posed else 1]
    assert len(widths) > 40
    assert 2 * widths[: len(widths) // 4].mean() < widths[-len(widths) // 3 :].mean()
    files = [file for output in outputs.values() for file in output.get("3d", [])]
    assert sorted(file["filename"][-4:] for file in files) == [".glb", ".ply"]
    assert all((server.base / "output/3d" / f["filename"]).stat().st_size > 9999 for f in files)


def decoding_splats(path):
    return {
        "decoder": node(
            "Int8Sam3dLoader",
            weights="slat_decoder_gs-int8-convrot.safetensors",
            precision="stored",
        ),
        "latent": node("Int8LoadStructuredLatent", path=path),
        "splat": node("Int8Sam3dDecode", decoder=["decoder", 0], latent=["latent", 0]),
        "image": node(
            "RenderSplat",
            splat=["splat", 0],
            width=64,
            height=64,
            frames=1,
            splat_scale=1,
            sharpen=1,
            headlight_shading=0,
            opacity_threshold=0,
            render_style="color",
            background="#000000",
        ),
        "show": node("PreviewImage", images=["image", 0]),
    }


def test_latents_are_found_only_in_comfyuis_folders(server):
    coords, feats = surface(30)
    coords[20:, 0] = 1
    (server.base / "output/推理 1").mkdir(parents=True)
    for path in ("output/推理 1/slat.pt", "outside.pt"):
        torch.save({"coords": coords, "feats": feats}, server.base / path)
    for path in (
        "output/推理 1/slat.pt",
        "output\\推理 1\\slat.pt",
        f' "{server.base}/output/推理 1/slat.pt"',
    ):
        assert len(server.run(decoding_splats(path))["show"]["images"]) == 2
    for path in ("../outside.pt", "output/../../outside.pt", str(server.base / "outside.pt")):
        assert "is outside ComfyUI's" in failure(server, decoding_splats(path))
    assert "there is no file" in failure(server, decoding_splats("outside.pt"))


def test_the_doctor(server):
    (report,) = server.run({"doctor": node("Int8Doctor")})["doctor"]["text"]
    assert "any name.v2" in report
    assert "own loaders use these kernels" in report


def test_two_hundred_workflows_leave_no_growth_in_memory(start_server):
    rng = random.Random(0)
    with start_server() as server:
        for i in range(7):
            save_latent(server.base / f"input/{i}.latent", torch.randn(1, 256, 40 + i))
            torch.save(
                dict(zip(("coords", "feats"), surface(1500 + i), strict=True)),
                server.base / f"input/{i}.pt",
            )

        def workflow(i):
            audio = decoding_audio(f"{i % 7}.latent")
            return (speaking(seed=i), decoding_splats(f"{i % 7}.pt"), audio)[i % 3]

        endings, resident = [], []
        for first in range(0, 200, 20):
            jobs = [server.submit(workflow(i)) for i in range(first, first + 20)]
            for job in jobs:
                if rng.random() < 0.3:
                    server.call("/interrupt", {})
                if rng.random() < 0.2:
                    server.call("/free", {"unload_models": True, "free_memory": True})
                endings.append(server.result(job)["status"]["messages"][-1][0])
            resident.append(psutil.Process(server.pid).memory_info().rss >> 20)
    print(f"{endings.count('execution_interrupted')} interrupted; MB resident: {resident}")
    assert set(endings) == {"execution_success", "execution_interrupted"}
    assert min(resident[-3:]) < min(resident[2:5]) + 30, resident
