"""Reading dialogue pairs from files as people save them."""

from collections.abc import Iterator

from aelfast.terminal import say
from aelfast.text.analysers import normalise
from aelfast.text.readers.files import Drops, read_line_blocks, read_lines
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.sources import Paths, find_sources

__all__ = ["ReadOptions", "read_line_blocks", "read_lines", "read_pairs"]


def read_pairs(
    data: Paths, options: ReadOptions | None = None, language: str = "en"
) -> Iterator[tuple[str, str]]:
    """Every (query, response) of the files in `data`, in NFC and on one line each, with case kept.

    `language` chooses the dialogues that `demo` stands for. What is dropped is told on standard error.
    """
    options = options or ReadOptions()
    for source in find_sources(data, options, language):
        drops = Drops()
        for _, query, response in source.pairs(options, drops):
            yield normalise(query), normalise(response)
        for loss in drops.describe(source.place):
            say(f"{source.name}: dropped {loss}")
