"""The docs' Python blocks run, their `aelfast` commands parse, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from aelfast import cli
from tests.helpers import train_tiny, write_pairs

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [token for token in parse(page) if token.type == "fence" and token.info.strip() in languages]


def commands(script):
    """The arguments of each call of `aelfast` or `python -m aelfast` in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if "aelfast" not in line:
            continue
        lexer = shlex.shlex(re.sub(r"\s\d>", " >", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        parts = [[]]
        for word in lexer:
            if set(word) <= set(lexer.punctuation_chars):
                parts.append([])
            elif parts[-1] or not re.match(r"\w+=|(do|time|\$)$", word):
                parts[-1].append(word)
        for words in parts:
            for index, word in enumerate(words):
                called = index == 0 or words[index - 1] in ("-m", "--module", "--no-python")
                if called and Path(word).name == "aelfast":
                    yield words[index + 1 :]


def links(page):
    for token in parse(page):
        for part in [token, *(token.children or ())]:
            yield from (part.attrs[name] for name in ("href", "src") if name in part.attrs)
            if part.type.startswith("html"):
                yield from re.findall(r'(?:href|src|srcset)="([^"]*)"', part.content)


def anchors(page):
    """The headings' anchors, as GitHub forms them."""
    tokens = parse(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("docs"), "gan-ael")


@each([page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run(page, demo, tmp_path, monkeypatch):
    shutil.copytree(demo, tmp_path / "runs" / "demo")
    write_pairs(tmp_path / "pairs.tsv")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        # The leading newlines make a traceback point at the page's own line.
        exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)


def test_commands_are_found_wherever_a_script_has_them():
    script = """
        pip install aelfast && cd aelfast  # aelfast not this
        echo "a | b" | A=1 .venv/bin/aelfast generate 'my run' 2> log
        torchrun --nproc-per-node 2 -m aelfast train \\
            seq2seq --set a=[1,2]
    """
    assert list(commands(script)) == [["generate", "my run"], ["train", "seq2seq", "--set", "a=[1,2]"]]


@each(PAGES)
def test_commands_parse(page, capsys):
    for block in blocks(page, "sh", "bash", "shell"):
        for arguments in commands(block.content):
            try:
                cli._parse(arguments)
            except SystemExit as stop:
                assert stop.code == 0, f"aelfast {shlex.join(arguments)}\n{capsys.readouterr().err}"


@each(PAGES)
def test_relative_links_resolve(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            if link.fragment and target.suffix == ".md":
                assert unquote(link.fragment) in anchors(target), link.geturl()
