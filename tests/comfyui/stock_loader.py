"""Runs in ComfyUI's Python: makes a tiny Flux, converts it, and loads each file with stock code.

Prints each kind of file's error against the float model, or the exception that refused it;
and with a LoRA, how far our result is from stock's.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path[:0] = [str(Path.cwd()), str(Path(__file__).parents[2] / "python")]
folder = Path(sys.argv[1])


def main():
    from comfy.cli_args import args

    args.cpu = True
    import comfy.ldm.flux.model
    import comfy.ops
    import comfy.sd

    import comfy_int8
    from comfy_int8.checkpoint import Recipe, convert, open_checkpoint

    torch.manual_seed(0)
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 64}
    sizes |= {"hidden_size": 256, "mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "patch_size": 2}
    sizes |= {
        "depth_single_blocks": 1,
        "axes_dim": [16, 56, 56],
        "theta": 10000,
        "txt_ids_dims": [],
    }
    flux = comfy.ldm.flux.model.Flux(
        **sizes, qkv_bias=True, guidance_embed=False, operations=comfy.ops.disable_weight_init
    )
    weights = {n: torch.randn_like(t) * t.shape[-1] ** -0.5 for n, t in flux.state_dict().items()}
    inputs = (
        torch.randn(1, 16, 8, 8),
        torch.tensor([0.5]),
        torch.randn(1, 5, 64),
        torch.randn(1, 768),
    )

    lora = {}
    for name, w in weights.items():
        if "blocks" in name and w.dim() == 2:
            layer = f"diffusion_model.{name.removesuffix('.weight')}"
            lora[f"{layer}.lora_up.weight"] = torch.randn(len(w), 4) / 8
            lora[f"{layer}.lora_down.weight"] = torch.randn(4, w.shape[1]) * w.shape[1] ** -0.5

    @torch.inference_mode()
    def run(path, offloaded=None, strength=1):
        patcher = comfy.sd.load_diffusion_model(str(path))
        if offloaded is not None:
            patcher, _ = comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)
            patcher.patch_model(torch.device("cpu"), lowvram_model_memory=int(offloaded))
            assert patcher.model.model_lowvram == offloaded
        return patcher.model.diffusion_model(*inputs)

    def distance(actual, expected):
        return ((actual - expected).norm() / expected.norm()).item()

    def error(path):
        return distance(run(path), expected)

    def with_lora(path, offloaded, strength):
        exact, found = run(source, False, strength), {}
        for ours in (False, True):
            comfy_int8.register_kitchen_backend(ours)
            with torch.profiler.profile() as profile:
                found[ours] = run(path, offloaded, strength)
            assert any(event.name.startswith("int8::") for event in profile.events()) == ours
        return {
            "effect": distance(expected, exact),
            "stock": distance(found[False], exact),
            "ours": distance(found[True], exact),
            "apart": distance(found[True], found[False]),
        }

    results = {}
    for prefix in ("", "model.diffusion_model."):
        source = folder / "float.safetensors"
        save_file({prefix + name: tensor for name, tensor in weights.items()}, source)
        expected = run(source)
        for kind, recipe in (
            ("convrot", Recipe()),
            ("rows", Recipe(convrot_groupsize=0)),
            ("w4a8", Recipe(bits=4)),
            ("groups", Recipe(scale_groupsize=64)),
        ):
            path = folder / f"{kind}.safetensors"
            convert(open_checkpoint(source), path, recipe)
            for ours in (False, True):
                assert comfy_int8.register_kitchen_backend(ours) == ours
                try:
                    with torch.profiler.profile() as profile:
                        found = error(path)
                    assert any(event.name == "int8::linear" for event in profile.events()) == ours
                except KeyError as refusal:
                    found = repr(refusal)
                results.setdefault(kind, []).append(found)
    results["lora"] = [
        with_lora(folder / f"{kind}.safetensors", offloaded, strength)
        # The LoRA's effect must stand out from the noise, of which four bits have more.
        for kind, strength in (("convrot", 1), ("rows", 1), ("w4a8", 4))
        for offloaded in (False, True)
    ]
    print(json.dumps(results))


main()
