import json
import re
import shlex

import pytest
import torch
from helpers import ROOT
from llava import as_mlc, tiny_llava
from random_decoders import surface, write_cpu_amx
from random_mlc import write_cache
from safetensors.torch import load_file, save_file

from comfy_int8.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def the_examples_files(tiny_breeze, tiny_sam3d, tiny_same_s, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "breeze").symlink_to(tiny_breeze)
    (tmp_path / "SOURCE").symlink_to(tiny_sam3d)
    torch.save(load_file(tiny_sam3d), "slat_decoder_gs.ckpt")
    torch.save(dict(zip(("coords", "feats"), surface(50), strict=True)), "slat.pt")
    write_cpu_amx(load_file(tiny_same_s), tmp_path / "same_s_decoder_int8_weights.bin")
    save_file({"latent_tensor": torch.randn(1, 256, 2)}, "audio.latent")
    llava = tiny_llava()
    llava.config.save_pretrained("llava-hf")
    write_cache(as_mlc(llava), tmp_path / "llava-q0f16-MLC")


@pytest.mark.usefixtures("the_examples_files")
@pytest.mark.parametrize(
    ("page", "written"),
    [
        ("README.md", "model-int8-convrot.safetensors"),
        ("python.md", "model-int8-convrot.safetensors"),
        ("breeze.md", "ann.safetensors"),
        ("decoders.md", "song.flac"),
        ("formats.md", "report.json"),
    ],
)
def test_the_examples_run(page, written, tmp_path):
    text = next(path for path in PAGES if path.name == page).read_text()
    for language, example in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(example, {})
        for command in re.findall(
            r"^comfy-int8 ((?:quantize|inspect|decode|doctor).*)", example, re.MULTILINE
        ):
            assert main(shlex.split(command, comments=True)) == 0
    assert (tmp_path / written).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "template", sorted((ROOT / "example_workflows").glob("*.json")), ids=lambda file: file.stem
)
def test_each_template_has_a_thumbnail_and_a_note_on_its_files(template):
    assert template.with_suffix(".jpg").read_bytes().startswith(b"\xff\xd8")
    nodes = json.loads(template.read_bytes())["nodes"]
    (note,) = (node for node in nodes if node["type"] == "MarkdownNote")
    assert note["widgets_values"][0].startswith("## Files")
