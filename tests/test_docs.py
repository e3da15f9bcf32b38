"""The docs name all that a user can meet, and their links lead somewhere."""

import re

import pytest


def pages(root):
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def unnamed(names, text):
    assert names
    return sorted(name for name in names if f"`{name}`" not in text)


def test_links_lead_to_a_file_and_a_heading(root):
    for page in pages(root):
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_readme_links_to_every_page(root):
    readme = (root / "README.md").read_text()
    assert [page.name for page in pages(root)[1:] if f"](docs/{page.name}" not in readme] == []


@pytest.mark.parametrize(
    "command", ["run", "test", "explore", "watch", "protect", "replay", "compare", "check", "list"]
)
def test_every_option_is_named(misstep, root, command):
    def options(text):
        return set(re.findall(r"--[a-z][a-z-]*", text))

    offered = options(misstep(command, "--help").out)
    assert len(offered) > 1
    assert offered - options("".join(page.read_text() for page in pages(root))) == set()


def test_every_cause_is_named(root, reference):
    code = "".join(path.read_text() for path in (root / "harness/checker").rglob("*") if path.suffix in (".cpp", ".h"))
    causes = re.findall(r'(?:constexpr Cause \w+\{\s*(?:\.name = )?|\.name_in_trainer = )"(.+?)"', code)
    assert unnamed(causes, reference["properties"]) == []


def test_every_key_of_a_history_event_is_named(root):
    keys = re.findall(r'field\("(\w+)"', (root / "harness/history/fields.h").read_text())
    assert unnamed(keys, (root / "docs/formats.md").read_text()) == []
