"""The small dialogues of the chatterbot-corpus package."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from aelfast.errors import UserError
from aelfast.text.readers.dialogue import Pairs
from aelfast.text.readers.drops import Drops

_FOLDERS = {"en": "english", "zh": "chinese", "ko": "korean"}


def demo_files(language: str) -> tuple[Path, ...]:
    """Every topic but programming, whose answers are listings."""
    package = find_spec("chatterbot_corpus")
    if package is None or package.origin is None:
        raise UserError("demo needs its dialogues: run pip install chatterbot-corpus")
    folder = Path(package.origin).parent / "data" / _FOLDERS[language]
    return tuple(sorted(path for path in folder.glob("*.yml") if path.stem != "coding"))


def small_talk(files: Iterable[Pairs], drops: Drops) -> Pairs:
    """Each one-line pair once: the English topics repeat ten pairs a hundred times each."""
    seen = set()
    for pairs in files:
        for line, query, response in pairs:
            if "\n" in query.strip() or "\n" in response.strip():
                drops.add("of several lines", line)
            elif (query, response) in seen:
                drops.add("repeated", line)
            else:
                seen.add((query, response))
                yield line, query, response
