import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNABLE = ("accuracy", "api", "checkpoints", "formats", "integrations", "moe", "optimize", "pytorch")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)])
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks:
        if "distilbert/distilgpt2" in block:
            request.getfixturevalue("distilgpt2")
        exec(compile(block, page, "exec"), names)


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_moe_example(capsys):
    runpy.run_path(str(ROOT / "examples/moe.py"))["main"]()
    output = capsys.readouterr().out
    assert "converted 2 of 3" in output
    assert 0 < float(output.split()[-1]) < 0.03
