"""Each way to install, of the last commit, from outside the checkout."""

import shutil
import zipfile

import pytest
import torch
from helpers import ROOT

import comfy_int8

OLDEST, FIRST_NATIVE, NEWEST = "torch==2.7.1", "torch==2.10.0", "torch"


@pytest.fixture
def clone(host, tmp_path):
    folder = tmp_path / "custom_nodes" / "我的 pack.v2"
    host.run("git", "clone", ROOT, folder)
    return folder


def test_one_wheel_serves_every_torch_and_the_registry_archive_needs_no_compiler(
    host, clone, tmp_path
):
    builder = host(FIRST_NATIVE)
    builder.run(clone / "scripts/release", "wheel", PATH=builder.path)
    (wheel,) = (clone / "dist").glob("*-py3-none-manylinux*.whl")
    for release, kernels in ((FIRST_NATIVE, "native"), (NEWEST, "native"), (OLDEST, "fallback")):
        user = host(release)
        user.pip("install", wheel)
        assert ("needs torch 2.10 or later" in user.main_job(kernels)) == (release == OLDEST)

    builder.run(clone / "scripts/release", "archive", PATH=builder.path)
    zipfile.ZipFile(clone / "dist/node.zip").extractall(tmp_path / "pack")
    user = host(NEWEST)
    assert "came built" in user.run(user.python, tmp_path / "pack/install.py", PATH="")
    user.main_job("native", tmp_path / "pack")


def test_a_source_archive_with_and_without_a_compiler(host, clone):
    user = host(NEWEST)
    user.run(clone / "scripts/release", "sdist", PATH=user.path)
    (archive,) = (clone / "dist").glob("*.tar.gz")
    for compiler, kernels in (("no-such-compiler", "fallback"), ("c++", "native")):
        user.pip("install", "--force-reinstall", "--no-deps", archive, CXX=compiler)
        user.main_job(kernels)


def test_a_git_url(host):
    user = host(FIRST_NATIVE)
    user.pip("install", f"git+{ROOT.as_uri()}")
    user.main_job("native")


def test_a_clone_without_pythons_headers(host, clone):
    user = host(NEWEST)
    user.pip("install", "pybind11")
    assert "there is no c++" in user.run(user.python, clone / "install.py", PATH="")
    assert "install.py" in user.main_job("fallback", clone)
    output = user.run(user.python, clone / "install.py", "-DPython_INCLUDE_DIR=/nowhere")
    assert "probes are left out" in output
    user.main_job("native", clone)


def test_a_clone_on_torch_2_7(host, clone):
    user = host(OLDEST)
    assert "needs torch 2.10" in user.run(user.python, clone / "install.py")
    user.main_job("fallback", clone)


def test_a_cpp_program_runs_a_saved_module(host, tmp_path):
    user = host(FIRST_NATIVE)
    model = comfy_int8.quantize_model(
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 5))
    )
    comfy_int8.save_model(model, tmp_path / "model.safetensors")
    script = """import torch, comfy_int8
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 5))
torch.jit.script(comfy_int8.load_model(model, "model.safetensors")).save("module.pt")"""
    user.run(user.python, "-c", script, cwd=tmp_path, PYTHONPATH=str(ROOT / "python"))
    (libtorch,) = user.folder.glob("lib/*/site-packages/torch")
    user.run(
        "cmake",
        ROOT / "tests/install/libtorch",
        f"-DTORCH_DIR={libtorch}",
        cwd=tmp_path,
        PATH=user.path,
    )
    user.run("cmake", "--build", tmp_path, PATH=user.path)
    library = ROOT / "python/comfy_int8/libcomfy_int8_cpu.so"
    printed = user.run(tmp_path / "run_module", library, tmp_path / "module.pt", 64)
    actual = torch.tensor([float(line) for line in printed.split()])
    torch.testing.assert_close(actual, model(torch.linspace(-1, 1, 64)))


def test_the_kernels_cross_compile_for_windows(host, tmp_path):
    compiler = shutil.which("x86_64-w64-mingw32-g++-posix") or pytest.skip("this needs MinGW-w64")
    options = ["-DINT8_TORCH=OFF", "-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64"]
    user = host(NEWEST)
    user.run(
        "cmake", ROOT, *options, f"-DCMAKE_CXX_COMPILER={compiler}", cwd=tmp_path, PATH=user.path
    )
    output = user.run("cmake", "--build", tmp_path, "--parallel", 2, PATH=user.path)
    assert "amx.cpp.obj" in output
    assert "warning" not in output
