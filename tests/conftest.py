import os
from pathlib import Path

import pytest
import torch
from card import on_card
from hypothesis import HealthCheck, settings
from random_breeze import write_folder
from random_decoders import sam3d_weights, same_s_weights
from safetensors.torch import save_file

import comfy_int8
from comfy_int8.checkpoint import Recipe, convert, open_checkpoint
from comfy_int8.ops.library import OPERATORS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("COMFY_INT8_EXAMPLES", "60")),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

CPU_BACKENDS = [name for name in comfy_int8.backends() if name != "cuda"]
NATIVE_BACKENDS = [name for name in CPU_BACKENDS if name != "torch"]
# As the card chooses, then with each lesser family of products forced.
CARD_BACKENDS = ["cuda", "cuda-mma", "cuda-direct"] if "cuda" in comfy_int8.backends() else []


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """The reference vectors, which are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "golden").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is absent")
    return folder


@pytest.fixture(scope="session")
def fallback():
    """The plain-PyTorch operators, under the same names."""
    return type("Fallback", (), {name: staticmethod(op) for name, (op, _) in OPERATORS.items()})


def _operators(request, fallback):
    if request.param == "torch":
        yield fallback
    elif request.param.startswith("cuda"):
        with on_card(request.param.split("-")[1:]) as operators:
            yield operators
    else:
        comfy_int8.select_backend(request.param)
        yield torch.ops.int8
        comfy_int8.select_backend(NATIVE_BACKENDS[0])


# The operators on each back end in turn: the native CPU ones; those and a card's; those and the fallback.
native = pytest.fixture(_operators, params=NATIVE_BACKENDS, name="native")
kernels = pytest.fixture(_operators, params=NATIVE_BACKENDS + CARD_BACKENDS, name="kernels")
ops = pytest.fixture(_operators, params=CPU_BACKENDS + CARD_BACKENDS, name="ops")
cpu_ops = pytest.fixture(
    _operators, params=CPU_BACKENDS, name="cpu_ops"
)  # all of those but a card's


@pytest.fixture(scope="session")
def tiny_breeze(tmp_path_factory):
    """A folder with a tiny random Breeze, in BF16 and in INT8."""
    folder = tmp_path_factory.mktemp("breeze")
    source = open_checkpoint(write_folder(folder, full=False))
    convert(source, folder / "model-int8-convrot.safetensors", Recipe())
    return folder


@pytest.fixture(scope="session")
def tts(tiny_breeze):
    return comfy_int8.BreezeTTS.load(tiny_breeze, "cpu")


def _saved(tmp_path_factory, make, *sizes):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("decoder") / "decoder.safetensors"
    save_file(make(*sizes), path)
    return path


@pytest.fixture(scope="session")
def tiny_sam3d(tmp_path_factory):
    return _saved(tmp_path_factory, sam3d_weights, 128, 2)


@pytest.fixture(scope="session")
def tiny_same_s(tmp_path_factory):
    return _saved(tmp_path_factory, same_s_weights, 128, 2)
