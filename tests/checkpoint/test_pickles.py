import collections
import json

import pytest
import torch
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves

import comfy_int8
from comfy_int8.checkpoint import open_checkpoint
from comfy_int8.checkpoint.safetensors_files import DTYPES
from comfy_int8.cli import main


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


class Slotted:
    __slots__ = ("held",)


Pair = collections.namedtuple("Pair", "first second")
CONTENTS = st.recursive(
    st.builds(lambda n: torch.full((2,), n), st.integers(0, 999)) | st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from(["a", "model", "state_dict", 3, 4]), inner, max_size=3)
    ),
    max_leaves=20,
)


@given(CONTENTS)
def test_no_tensor_is_dropped(tmp_path_factory, saved):
    torch.save(saved, path := tmp_path_factory.mktemp("nested") / "a.pt")
    expected = [int(t[0]) for t in tree_leaves(saved) if isinstance(t, torch.Tensor)]
    assert sorted(int(e.load()[0]) for e in open_checkpoint(path).entries.values()) == sorted(
        expected
    )


def test_the_names_of_nested_tensors(tmp_path):
    t, slotted = torch.ones(1), Slotted()
    slotted.held, deep, shared = t, {"w": t}, {"w": t}
    for _ in range(30):
        deep = {"d": deep}
    saved = {"model": {"w": t, "rows": [t, (t,)]}, "by_number": {7: t}, "object": slotted}
    saved |= {"deep": deep, "one": shared, "other": shared, "loop": saved}
    saved["loop"]["model"]["again"] = saved["model"]
    torch.save(saved, tmp_path / "a.pt")
    names = {name for name in open_checkpoint(tmp_path / "a.pt").entries if "loop" not in name}
    assert names == {
        *("w", "rows.0", "rows.1.0", "by_number.7", "object.held", "one.w", "other.w"),
        "deep." + "d." * 30 + "w",
    }


def doubling(levels):
    node = [torch.ones(1)]
    for _ in range(levels):
        node = [node, node]
    return node


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two of its tensors have this name"),
        ({"w": torch.eye(2).to_sparse()}, "w: its dtype or form is not supported"),
        ({"model": torch.nn.Linear(2, 2)}, "save its state_dict"),
        (doubling(60), "names pass 64 MB"),
    ],
    ids=["clash", "sparse", "module", "doubling"],
)
def test_what_cannot_be_kept_is_refused(tmp_path, saved, cause):
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(comfy_int8.CheckpointError, match=cause):
        [entry.load() for entry in open_checkpoint(tmp_path / "a.pt").entries.values()]


def test_a_training_checkpoint_loads_and_its_converted_file_keeps_everything(tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(64, 4))

    model = make()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    paths = [str(tmp_path / name) for name in ("a.ckpt", "a.safetensors")]
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, paths[0])
    assert main(["quantize", *paths]) == 0
    assert "optimizer.state.0.exp_avg" in open_checkpoint(paths[1]).entries
    for path in paths:
        assert_same(comfy_int8.load_model(make(), path)[0].bias, model[0].bias)


def test_a_key_named_model_may_be_a_part_of_the_model(tmp_path):
    def make():
        return torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("model", "head")})

    whole = make()
    torch.save({name: part.state_dict() for name, part in whole.items()}, tmp_path / "a.pt")
    assert_same(comfy_int8.load_model(make(), tmp_path / "a.pt").state_dict(), whole.state_dict())


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    "stem", ["pytorch_model-{}.bin", "model-{}.safetensors", "model-{}.fp16.safetensors"]
)
def test_one_shard_stands_for_them_all(tmp_path, stem, indexed):
    files = {name: stem.format(f"0000{i}-of-00002") for i, name in enumerate("ab", 1)}
    for name, file in files.items():
        (torch.save if "bin" in stem else save_file)({name: torch.ones(1)}, tmp_path / file)
    if indexed:
        index = "pytorch_model.bin.index.json" if "bin" in stem else "model.safetensors.index.json"
        (tmp_path / index).write_text(json.dumps({"weight_map": files}))
    for given_path in (tmp_path, *tmp_path.iterdir()):
        assert sorted(open_checkpoint(given_path).entries) == ["a", "b"]
    (tmp_path / files["b"]).unlink()
    with pytest.raises(comfy_int8.CheckpointError, match=files["b"]):
        open_checkpoint(tmp_path / files["a"])
