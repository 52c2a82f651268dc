"""What can be checked without running a page, and the reading of pages itself."""

import re

import pytest

import deform_compat
from deform_compat import export, names, testing
from tests.docs.pages import PAGES, blocks_in, blocks_of, lines_not_in, script_for, text_of
from tests.support.processes import ROOT

RUN = ("sh", "python", "text")
NOT_CODE = ("ini", "formula")


@pytest.mark.parametrize("page", PAGES)
def test_each_block_runs_or_says_why_not(page):
    blocks = blocks_of(page)
    assert text_of(page).count("```") == 2 * len(blocks), "an indented block would be missed"
    for block in blocks:
        assert block.is_left_out or block.language in RUN + NOT_CODE, block
        assert block.is_left_out or block.note in ("", "fails"), block


@pytest.mark.parametrize("page", PAGES)
def test_the_tasks_and_files_that_a_page_names_exist(page):
    text = text_of(page)
    for task in re.findall(r"python dev\.py (\w+)", text):
        assert f"\ndef {task}(arguments" in text_of("dev.py")
    for path in re.findall(r"\b(?:tests|examples|benchmarks|recipes)/[\w/]+\.(?:py|txt)", text):
        assert (ROOT / path).is_file()


@pytest.mark.parametrize("page", [page for page in PAGES if "/" not in page])
def test_the_links_from_outside_the_manual_lead_somewhere(page):
    """MkDocs checks those inside it."""
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", text_of(page)):
        assert (ROOT / path).is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_the_api_page_has_each_public_function():
    public = {
        f"{module.__name__}.{name}"
        for module in (deform_compat, export, testing)
        for name in module.__all__
    }
    assert set(re.findall(r"^::: (.*)", text_of("docs/reference/api.md"), re.MULTILINE)) == public


def test_the_settings_page_has_each_word():
    for word in (*names.ON, *names.OFF, *names.FLAGS):
        assert f"`{word}`" in text_of("docs/reference/settings.md")


def test_the_changelog_has_this_version():
    assert f"\n## {deform_compat.__version__}\n" in text_of("CHANGELOG.md")


def test_a_page_becomes_a_script_in_order():
    blocks = blocks_in(
        "```python\nx = 1\n```\n"
        "```sh\nfirst\n```\n"
        "<!-- not run: it needs a GPU -->\n```sh\nnever\n```\n"
        "```python\nprint(x)\n```\n"
        "```sh\nlast\n```\n"
    )
    words = re.findall(r"first|never|x = 1\nprint\(x\)|python page.py|last", script_for(blocks))
    assert words == ["first", "x = 1\nprint(x)", "python page.py", "last"]


@pytest.mark.parametrize(
    ("printed", "is_shown"),
    [
        ("12 calls on   cpu took 1.5 s, and so on", True),
        ("3 calls on portable took 20 ms, and so on", False),
        ("3 calls on cpu took a while, and so on", False),
        ("", False),
    ],
)
def test_only_numbers_and_cut_text_may_differ_from_what_is_shown(printed, is_shown):
    blocks = blocks_in("```text\n3 calls on cpu took 20 ms, ...\n```\n")
    assert (lines_not_in(printed, blocks) == []) == is_shown
