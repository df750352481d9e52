"""Reading dialogue pairs from files as people save them."""

from collections.abc import Iterator

from aelfast.errors import UserError
from aelfast.terminal import say
from aelfast.text.analysers import normalise
from aelfast.text.readers.drops import Drops
from aelfast.text.readers.files import read_line_blocks, read_lines
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.sources import Paths, Source, find_sources

__all__ = ["ReadOptions", "read_line_blocks", "read_lines", "read_pairs"]


def no_pairs(source: Source, drops: Drops) -> UserError:
    dropped = "; ".join(drops.describe(source.place))
    what = "text" if source.format == "sentences" else "pairs"
    return UserError(f"{source.name} has no {what}: " + (f"dropped {dropped}" if dropped else "it is empty"))


def read_pairs(
    data: Paths, options: ReadOptions | None = None, language: str = "en"
) -> Iterator[tuple[str, str]]:
    """Every (query, response) of the files in `data`, in NFC and on one line each, with case kept.

    `language` chooses the dialogues that `demo` stands for. A file with no pair is an error, and what
    was dropped from any other is told on standard error.
    """
    options = options or ReadOptions()
    for source in find_sources(data, options, language):
        drops, found = Drops(), False
        for _, query, response in source.pairs(options, drops):
            found = True
            yield normalise(query), normalise(response)
        if not found:
            raise no_pairs(source, drops)
        for loss in drops.describe(source.place):
            say(f"{source.name}: dropped {loss}")
