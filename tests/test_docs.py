import re

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "written"),
    [("python.md", "model-int8-convrot.safetensors"), ("breeze.md", "ann.safetensors")],
)
def test_the_examples_run(page, written, tiny_breeze, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "breeze").symlink_to(tiny_breeze)
    for example in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL
    ):
        exec(example, {})
    assert (tmp_path / written).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
