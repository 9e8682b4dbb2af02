"""Feeds seeded damage to one reader, under a cap on memory and time: `fuzz.py READER COUNT FOLDER`.

Prints the counts of inputs that were refused and accepted. Any other outcome ends it with a traceback.
"""

import faulthandler
import json
import random
import re
import resource
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save, save_file

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from damage import damaged_bytes, damaged_header, damaged_json, damaged_member, damaged_tensors
from random_decoders import sam3d_weights, same_s_weights, surface, write_cpu_amx
from random_mlc import write_cache

import comfy_int8
from comfy_int8.checkpoint import Recipe, convert, open_checkpoint
from comfy_int8.models.latents import read_latent
from comfy_int8.models.same_s.job import LATENT_FORMS
from comfy_int8.speech.scripts import parse_script

EXPLAINED = r"the script|(the latent|feats) must be \["  # of input that is no file


def every_tensor(path):
    return {
        name: e.load_as(torch.float32).clone() for name, e in open_checkpoint(path).entries.items()
    }


def marker(folder):
    weight, scale = torch.ops.int8.quantize(torch.randn(4, 256), 64, scale_groupsize=64)
    fields = comfy_int8.TensorWiseINT8Layout(64, 64).to_fields() | {
        "params": {"quarot": False},
        "in_features": 256,
    }

    def in_file(rng, _):
        text, tensors = (
            damaged_json(rng, json.dumps(fields).encode()),
            {"a.weight": weight, "a.weight_scale": scale},
        )
        if rng.random() < 0.5:
            return save(tensors | {"a.comfy_quant": torch.tensor(list(text), dtype=torch.uint8)})
        record = damaged_json(rng, json.dumps({"layers": {"a": fields}}).encode())
        return save(tensors, {"_quantization_metadata": record.decode(errors="replace")})

    save_file({"a.weight": torch.randn(4, 256)}, folder / "a.safetensors")
    return folder / "a.safetensors", every_tensor, in_file, False


def low_bits(folder):
    files = []
    for bits in (3, 4, 5, 6):
        layout = comfy_int8.TensorWiseINT8Layout(64, bits=bits)
        stored = comfy_int8.QuantizedWeight.quantize(torch.randn(4, 256), layout).stored()
        files.append({**stored, "comfy_quant": layout.to_marker()})

    def damage(rng, _):
        tensors = rng.choice(files)
        if rng.random() < 0.3:
            text = damaged_json(rng, bytes(tensors["comfy_quant"]))
            return save(tensors | {"comfy_quant": torch.tensor(list(text), dtype=torch.uint8)})
        if rng.random() < 0.3:
            return rng.choice((damaged_header, damaged_bytes))(rng, save(tensors))
        return damaged_tensors(rng, tensors)

    def read(path):
        for layer in open_checkpoint(path).int8_layers().values():
            weight = layer.load()
            for m in (1, 9):
                weight.linear(torch.ones(m, weight.shape[1]))
        return every_tensor(path)

    save_file(files[0], folder / "a.safetensors")
    return folder / "a.safetensors", read, damage, False


def manifest(folder):
    blob = write_cpu_amx(same_s_weights(64, 1), folder / "w.bin")
    return folder / "w_manifest.txt", lambda _: decode_audio(blob), damaged_bytes, True


def decode_audio(path):
    return comfy_int8.SameSDecoder.load(path, "cpu").decode(torch.ones(1, 256, 1))


def mlc_index(folder):
    shapes = {
        "l.self_attn.qkv_proj.weight": (8, 4),
        "l.self_attn.o_proj.weight": (4, 4),
        "l.mlp.gate_up_proj.weight": (6, 4),
    }
    index = write_cache(((n, torch.randn(s)) for n, s in shapes.items()), folder, 100)
    return index, every_tensor, damaged_json, False


def mlc_shard(folder):
    index, *_ = mlc_index(folder)
    return folder / "params_shard_0.bin", lambda _: every_tensor(index), damaged_bytes, True


def latent(suffix, damage, checked):
    def make(folder):
        path, tensors = (
            folder / f"slat.{suffix}",
            dict(zip(("coords", "feats"), surface(9), strict=True)),
        )
        writers = {
            "pt": torch.save,
            "npz": lambda t, p: np.savez_compressed(p, **t),
            "safetensors": save_file,
        }
        writers[suffix](tensors, path)
        return path, comfy_int8.StructuredLatent.load, damage, checked

    return make


def audio_latent(folder):
    np.save(folder / "a.npy", np.ones((1, 256, 1), np.float32))
    return folder / "a.npy", lambda path: read_latent(path, LATENT_FORMS), damaged_bytes, False


def voice(folder):
    comfy_int8.Voice(torch.randint(100, (3, 16)), "Hello.").save(folder / "v.safetensors")
    return folder / "v.safetensors", comfy_int8.Voice.load, damaged_header, False


def script(folder):
    (folder / "s.txt").write_text(
        json.dumps([{"speaker": name, "text": "Hi (sigh)."} for name in ("Ann", "Bob")])
    )
    lines = "**Ann:** At 10:30?\n[Bob] Yes.\n继续：好\n- bob: (laugh) see https://x\n".encode()

    def damage(rng, data):
        return (
            damaged_json(rng, data)
            if rng.random() < 0.5
            else damaged_bytes(rng, damaged_bytes(rng, lines) or lines)
        )

    def read(path):
        return parse_script(path.read_bytes().decode(errors="replace"), ["Ann", "Bob", "继续"])

    return folder / "s.txt", read, damage, False


def weights(make_weights, decode):
    def make(folder):
        save_file(make_weights(64, 1), folder / "float.safetensors")
        convert(
            open_checkpoint(folder / "float.safetensors"), folder / "int8.safetensors", Recipe()
        )
        both = [
            comfy_int8.checkpoint.reading.read_tensors(folder / f"{n}.safetensors")
            for n in ("float", "int8")
        ]
        both = [{name: e.load().clone() for name, e in file.entries.items()} for file in both]

        def read(path):
            result = decode(path)
            assert result.isfinite().all()

        return (
            folder / "float.safetensors",
            read,
            lambda rng, _: damaged_tensors(rng, rng.choice(both)),
            False,
        )

    return make


def decode_splats(path):
    splats = comfy_int8.Sam3dGaussianDecoder.load(path, "cpu").decode([[1, 2, 3]], torch.ones(1, 8))
    return torch.cat((splats.positions, splats.scales, splats.rotations), 1)


# Each gives the file, how to read it, how to damage it, and whether all damage to its meaning can be seen.
READERS = {
    f.__name__: f
    for f in (marker, low_bits, manifest, mlc_index, mlc_shard, audio_latent, voice, script)
} | {
    "pt": latent("pt", damaged_bytes, True),
    "pt_pickle": latent("pt", damaged_member, False),
    "npz": latent("npz", damaged_bytes, True),
    "npz_array": latent("npz", damaged_member, False),
    "safetensors": latent("safetensors", damaged_header, False),
    "same_s": weights(same_s_weights, decode_audio),
    "sam3d": weights(sam3d_weights, decode_splats),
}


def cap_memory(spare_bytes):
    limit = psutil.Process().memory_info().data + spare_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def fuzz(name, count, folder):
    folder.mkdir()
    torch.manual_seed(0)
    path, read, damage, is_checked = READERS[name](folder)
    clean, expected, refused = path.read_bytes(), read(path), 0
    for seed in range(count):
        path.unlink()  # the last one may still be mapped
        path.write_bytes(damage(random.Random(seed), clean))
        faulthandler.dump_traceback_later(30, exit=True)
        try:
            result = read(path)
            if is_checked:
                torch.testing.assert_close(result, expected, rtol=0, atol=0)
        except Exception as error:
            named = isinstance(error, comfy_int8.CheckpointError) and str(folder) in str(error)
            if not (named or (type(error) is ValueError and re.search(EXPLAINED, str(error)))):
                raise AssertionError(f"{name}, seed {seed}") from error
            refused += 1
    faulthandler.cancel_dump_traceback_later()
    return refused, count - refused


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cap_memory(1 << 30)
    names = READERS if sys.argv[1] == "all" else sys.argv[1:2]
    print(
        json.dumps({name: fuzz(name, int(sys.argv[2]), Path(sys.argv[3]) / name) for name in names})
    )
