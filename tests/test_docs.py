"""The manual's self-contained examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("ignore:an operand of")
@pytest.mark.parametrize(
    "page", ["api", "shapes", "precision", "memory", "custom-ops", "transforms", "batching"]
)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert any("assert" in block for block in blocks)
    exec(compile("\n".join(blocks), f"{page}.md", "exec"), {"__name__": "example"})


def test_links_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
