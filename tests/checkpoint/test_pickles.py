import pytest
import torch
from helpers import assert_same

import comfy_int8
from comfy_int8.checkpoint import open_checkpoint
from comfy_int8.checkpoint.safetensors_files import DTYPES


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("wrapper", [None, "model", "state_dict"])
def test_tensors_come_back_as_torch_load_gives_them(tmp_path, protocol, wrapper):
    base, tagged = torch.randn(6, 8), torch.ones(2)
    tagged.note = "an attribute"
    tensors = {str(t): (base.abs() * 9).to(t) for t in DTYPES.values() if not t.is_complex}
    tensors |= {
        "view": base[1::2, 3:].t(),
        "whole": base,
        "scalar": base[2, 3],
        "none": torch.ones(0, 2),
    }
    tensors |= {
        "parameter": torch.nn.Parameter(base + 1),
        "tagged": tagged,
        "row": base[0].expand(3, 8),
    }
    torch.save(
        {wrapper: tensors, "step": 5} if wrapper else tensors,
        tmp_path / "a.pt",
        pickle_protocol=protocol,
    )
    assert_same(
        {name: e.load() for name, e in open_checkpoint(tmp_path / "a.pt").entries.items()}, tensors
    )


def test_a_pickled_module_is_explained(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pt")
    with pytest.raises(comfy_int8.CheckpointError, match="save its state_dict"):
        open_checkpoint(tmp_path / "a.pt")


@pytest.mark.parametrize("suffix", [".pt", ".bin", ".ckpt", ".json", ".npz", ""])
def test_what_save_model_wrote_opens_under_any_name(tmp_path, suffix):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(64, 4))

    model, x = comfy_int8.quantize_model(make()), torch.randn(64)
    comfy_int8.save_model(model, tmp_path / f"saved{suffix}")
    assert_same(comfy_int8.load_model(make(), tmp_path / f"saved{suffix}")(x), model(x))
