"""The documentation's Python examples run as written; each page is one program."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, code in EXAMPLES.items() if code])
def test_a_pages_examples_run_and_their_assertions_hold(page):
    if "torchrec" in EXAMPLES[page]:
        pytest.importorskip("torchrec")
    exec(compile(EXAMPLES[page], page, "exec"), {})
