"""Every Python block of the README and the docs runs, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pydecode

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\((?!\w+://)([^)#\s]*)#?([^)]*)\)")


def page_as_script(text):
    """Join a page's Python blocks, each on its own lines, so that a traceback names the place."""
    lines = []
    for block in PYTHON_BLOCK.finditer(text):
        indent, code = block.groups()
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(indent) for line in code.splitlines()]
    return "\n".join(lines)


def pages_with_code():
    for page in PAGES:
        if script := page_as_script(page.read_text(encoding="utf-8")):
            marks = [pytest.mark.models] if "from_pretrained(" in script else []
            marks += [pytest.mark.slow] if marks and page.name != "README.md" else []
            yield pytest.param(script, id=page.name, marks=marks)


@pytest.mark.parametrize("script", list(pages_with_code()))
def test_the_python_blocks_of_a_page_run(script, tmp_path):
    for extra in ("inspect_ai", "torch", "transformers", "trl"):
        if re.search(rf"^(import|from) {extra}\b", script, re.MULTILINE):
            pytest.importorskip(extra)
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    # A process of its own, because a page may change the thread count or other global state.
    result = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(pydecode.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


def test_blocks_keep_their_line_numbers_and_other_languages_are_left_out():
    page = "# Title\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = a\n  ```\n"
    assert page_as_script(page).split("\n") == ["", "", "a = 1", *[""] * 6, "b = a"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_and_headings_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, heading in LOCAL_LINK.findall(prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not heading or heading in anchors(target), target.name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_page_installs_the_unrelated_package_of_the_same_name(page):
    assert not re.search(r"pip install [\"']?pydecode(?!-lm)", page.read_text(encoding="utf-8"))
