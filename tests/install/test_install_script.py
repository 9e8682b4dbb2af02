"""The steps of `install.py` that need no compiler."""

import importlib.util
from contextlib import nullcontext

import pytest
from helpers import ROOT


@pytest.fixture
def script(tmp_path):
    """The script, for a pack in a folder of its own."""
    spec = importlib.util.spec_from_file_location("install", ROOT / "install.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ROOT, module.PACKAGE = tmp_path, tmp_path / "python/comfy_int8"
    module.BUILD = tmp_path / "build"
    module.PACKAGE.mkdir(parents=True)
    module.BUILD.mkdir()
    (module.PACKAGE / "comfy_int8_cpu.dll").write_text("old")
    return module


def test_a_new_library_takes_the_place_of_the_old(script):
    (script.BUILD / "comfy_int8_cpu.dll").write_text("new")
    script.put_in_place(script.BUILD / "comfy_int8_cpu.dll")
    assert [file.read_text() for file in script.PACKAGE.iterdir()] == ["new"]


@pytest.mark.parametrize("starts_on", [["", "torch"], ["torch"], []])
def test_a_library_is_withdrawn_only_if_it_is_what_ends_the_process(script, starts_on):
    script.holds = lambda _, **settings: settings.get("COMFY_INT8_BACKEND", "") in starts_on
    guilty = starts_on == ["torch"]
    with pytest.raises(OSError, match="crashes Python") if guilty else nullcontext():
        script.withdraw_if_it_crashes()
    folder = script.BUILD if guilty else script.PACKAGE
    assert list(script.ROOT.rglob("*.dll")) == [folder / "comfy_int8_cpu.dll"]
