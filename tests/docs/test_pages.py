"""Static checks of the manual: every example has a runner, and every link, path and option exists."""

import re
import shlex

import pytest
import typer

from shardwright.cli.main import app
from tests.docs.pages import PAGES, ROOT, get_page_name, list_anchors, parse_examples, read_prose
from tests.docs.runners import find_runner

SOURCE_DIRECTORY = ROOT / "operator/shardwright"
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=get_page_name)


@parametrize_pages
def test_page_has_runner_for_every_example(page):
    for example in parse_examples(page.read_text(), get_page_name(page)):
        find_runner(example)
    unparsed_block = re.search(r"^ *~~~|\n\n {4}|<pre", read_prose(page), re.MULTILINE)
    assert not unparsed_block, "parse_examples reads only code blocks that are fenced with ```"


@pytest.mark.parametrize(
    "markdown",
    [
        "```sh\nrm file\n```",
        "- A list\n  ```json\n  {}\n  ```",
        "```\nwords\n```",
        "```text\nrm file\n```",
        "Run `curl\nlocalhost`.",
        "```yaml\nspec: {}\n```",
    ],
)
def test_find_runner_rejects_unknown_example(markdown):
    (example,) = parse_examples(markdown)
    with pytest.raises(LookupError):
        find_runner(example)


@parametrize_pages
def test_page_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = target.partition("#")
        linked_path = page.parent / path if path else page
        assert linked_path.exists(), target
        assert not anchor or anchor in list_anchors(linked_path), target


@parametrize_pages
def test_page_names_existing_targets_modules_and_paths(page):
    text = page.read_text()
    make_targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for target in re.findall(r"(?:`|^|^\$ )make ([a-z-]+)(?=[` ]*(?:$|`|#|[A-Z]+=))", text, re.MULTILINE):
        assert target in make_targets
    for module in re.findall(r"python -m ((?:tests|benchmarks|generators)[\w.]*\w)", text):
        path = ROOT.joinpath(*module.split("."))
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module
    for path in re.findall(
        r"[` ]((?:deploy|tests|benchmarks|charts|images|operator|\.github)/[\w./-]*\w)", text
    ):
        assert (ROOT / path).exists(), path
    packages = "|".join(path.parent.name for path in SOURCE_DIRECTORY.glob("*/__init__.py"))
    for path in re.findall(rf"`((?:{packages})/[\w./]*)`", text):
        assert (SOURCE_DIRECTORY / path).exists(), path


@parametrize_pages
def test_page_names_existing_cli_options(page):
    commands = typer.main.get_command(app).commands
    invocations = re.findall(r"(?:`|^\$ |^)shardwright ([a-z]+)\b([^`\n]*)", page.read_text(), re.MULTILINE)
    for name, arguments in invocations:
        known_options = {"--help"}
        for parameter in commands[name].params:
            known_options |= {*parameter.opts, *parameter.secondary_opts}
        words = shlex.split(arguments.partition("|")[0].rstrip("\\"), comments=True)
        options = {word.strip("[]").partition("=")[0] for word in words if word.lstrip("[").startswith("--")}
        assert options <= known_options


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    page_names = map(get_page_name, ROOT.glob("docs/**/*.md"))
    assert [name for name in page_names if f"({name})" not in readme] == []


def test_source_refers_to_existing_pages():
    source_files = [ROOT / "Makefile", *SOURCE_DIRECTORY.rglob("*.py"), *ROOT.glob("tests/sandbox/*.py")]
    page_names = {name for path in source_files for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert page_names
    assert [name for name in page_names if not (ROOT / name).exists()] == []


def test_deployment_guide_lists_every_example_manifest():
    guide = (ROOT / "docs/guides/deployments.md").read_text()
    manifest_names = {path.name for path in ROOT.glob("deploy/examples/*.yaml")} - {"demo.yaml"}
    assert set(re.findall(r"`([\w-]+\.yaml)`", guide)) == manifest_names
