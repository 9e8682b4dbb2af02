"""The `doctor` and `bench` commands."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, run_python

import comfy_int8
from comfy_int8.cli import main
from comfy_int8.ops.backends import cpu_objections
from comfy_int8.ops.loading import SCHEMAS, library_path

DOCTOR = "from comfy_int8.cli import main; main(['doctor'])"


def test_the_doctor_accounts_for_every_back_end(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert report.startswith(f"Active back end: {comfy_int8.backends()[0]}\n")
    states = dict(line.split(maxsplit=1) for line in report.partition("\n\n")[2].splitlines())
    assert states[comfy_int8.backends()[0]].startswith("in use")
    for name, objection in cpu_objections().items():
        assert states[name].startswith("not used: ") == bool(objection)


def test_the_doctor_blames_a_forced_back_end():
    report = run_python(DOCTOR, COMFY_INT8_BACKEND="torch").stdout
    assert "not used: COMFY_INT8_BACKEND is torch\n" in report
    assert "set COMFY_INT8_BACKEND" in report.partition("fix: ")[2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is not built"),
        (b"", "is damaged"),
        (
            library_path("cpu").read_bytes().replace(b"_interface_", b"_old_faces_"),
            "another version",
        ),
        (SCHEMAS[0].encode(), "does not load"),
    ],
    ids=["absent", "empty", "stale", "foreign"],
)
def test_without_a_usable_library_the_fallback_serves_and_the_fix_is_given(
    tmp_path, content, cause
):
    package = tmp_path / "python/comfy_int8"
    shutil.copytree(
        ROOT / "python/comfy_int8",
        package,
        ignore=shutil.ignore_patterns("*.so", "*.dylib", "*.dll"),
    )
    (tmp_path / "install.py").touch()
    if content is not None:
        (package / library_path("cpu").name).write_bytes(content)
    package.rename(package.with_name("bare"))
    program = "import torch, bare; "
    program += "print(bare.diagnose(), torch.ops.int8.quantize(torch.ones(1, 1))[0].item())"
    done = run_python(program, cwd=package.parent)
    assert done.stdout.startswith("Active back end: torch\n")
    assert done.stdout.endswith(" 127\n")
    for text in (done.stdout, done.stderr):
        assert text.count(cause) == 1
        assert str(tmp_path / "install.py") in text


FAULTY_LIBRARY = """
import pathlib, shutil, torch
def load(_):
    global library
    library = torch.library.Library("int8", "DEF")
    for schema in pathlib.Path({schemas!a}).read_text().splitlines():
        library.define(schema)
    library.define("_cpu_backends() -> str[]")
    library.define("_cpu_backend(str? name=None) -> str")
    library.impl("_cpu_backends", lambda: {listing}, "CompositeImplicitAutograd")
    library.impl("_cpu_backend", lambda name=None: "portable", "CompositeImplicitAutograd")
    library.impl("multi_linear", lambda *a, **k: torch.zeros(1, 1), "CPU")
torch.ops.load_library = load
import comfy_int8
one = torch.ones(1, 1)
print(comfy_int8.diagnose(), torch.ops.int8.multi_linear(3 * one, [one], []).item())
"""


@pytest.mark.parametrize("listing", ["int('vector too long')", "['portable', '']"])
def test_a_library_that_loads_and_then_fails_leaves_the_fallback(listing):
    schemas = str(ROOT / "python/comfy_int8/ops/schemas.txt")
    done = run_python(FAULTY_LIBRARY.format(schemas=schemas, listing=listing))
    assert done.stdout.startswith("Active back end: torch\n")
    assert done.stdout.endswith(" 3.0\n")
    assert "loads, but then fails" in done.stdout


def test_another_owner_of_the_namespace_is_named():
    program = (
        "import torch; taken = torch.library.Library('int8', 'DEF'); taken.define('linear() -> ()')"
    )
    with pytest.raises(AssertionError, match=r"ImportError: torch\.ops\.int8 is taken"):
        run_python(f"{program}; import comfy_int8")


def test_bench_gives_a_table_and_json(capsys):
    assert main(["bench", "--shape", "64", "96", "--rows", "20", "1", "--json"]) == 0
    printed, table = capsys.readouterr()
    report = json.loads(printed)
    assert [(r["m"], r["n"], r["k"]) for r in report["results"]] == [(1, 64, 96), (20, 64, 96)]
    assert report["results"][0]["form"] == "dot"
    seconds = report["results"][1]["seconds"]
    speedup = seconds["float32"] / seconds["comfy-int8"]
    assert report["summary"]["float32"]["5 to 64"]["lowest"] == speedup
    assert f"{speedup:.2f}x" in table
    assert f"{torch.get_num_threads()} threads" in table


def test_the_doctor_survives_a_back_end_that_this_cpu_lacks():
    absent = "neon" if "neon" not in comfy_int8.backends() else "amx"
    done = run_python(DOCTOR, COMFY_INT8_BACKEND=absent)
    assert f"cannot switch to the back end '{absent}'" in done.stderr
    assert "in use" in done.stdout
