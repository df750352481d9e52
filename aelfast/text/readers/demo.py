"""The small dialogues of the chatterbot-corpus package."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from aelfast.errors import UserError
from aelfast.text.readers.dialogue import Pair

_FOLDERS = {"en": "english", "zh": "chinese", "ko": "korean"}


def demo_files(language: str) -> tuple[Path, ...]:
    """Every topic but programming, whose answers are listings."""
    package = find_spec("chatterbot_corpus")
    if package is None or package.origin is None:
        raise UserError("demo needs its dialogues: run pip install chatterbot-corpus")
    if language not in _FOLDERS:
        raise UserError(f"demo has no dialogues in {language!r}; choose from {', '.join(_FOLDERS)}")
    folder = Path(package.origin).parent / "data" / _FOLDERS[language]
    return tuple(sorted(path for path in folder.glob("*.yml") if path.stem != "coding"))


def small_talk(files: Iterable[Iterable[Pair]]) -> Iterator[Pair]:
    """Each one-line pair once: one English topic repeats ten pairs a hundred times each."""
    seen = set()
    for line, query, response in chain.from_iterable(files):
        if "\n" not in query.strip() + response.strip() and (query, response) not in seen:
            seen.add((query, response))
            yield line, query, response
