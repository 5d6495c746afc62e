import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNABLE = ("accuracy", "api", "checkpoints", "formats", "integrations", "moe", "optimize", "pytorch")
WITH_DOWNLOADS = [pytest.param(f"docs/{name}.md", marks=pytest.mark.full) for name in ("embeddings", "fine-tuning")]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE), *WITH_DOWNLOADS])
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks:
        if "distilbert/distilgpt2" in block:
            request.getfixturevalue("distilgpt2")
        if "sentence_transformers" in block:
            pytest.importorskip("sentence_transformers", reason="sentence-transformers is no dependency")
        exec(compile(block, page, "exec"), names)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to {link}#{anchor}"


def test_the_moe_example(capsys):
    runpy.run_path(str(ROOT / "examples/moe.py"))["main"]()
    output = capsys.readouterr().out
    assert "converted 2 of 3" in output
    assert 0 < float(output.split()[-1]) < 0.03
