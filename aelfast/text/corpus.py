"""Everything that training needs from its files."""

from dataclasses import dataclass

from aelfast.errors import UserError
from aelfast.text.codec import Codec
from aelfast.text.config import TextConfig
from aelfast.text.pairs import PairSet
from aelfast.text.readers.options import ReadOptions
from aelfast.text.readers.sources import Paths
from aelfast.text.report import Report
from aelfast.text.survey import Survey


@dataclass(frozen=True)
class Corpus:
    train: PairSet
    valid: PairSet
    text: PairSet | None
    codec: Codec
    report: Report
    fingerprint: str  # of the texts, the split and the vocabulary; not of the files' names or format


def prepare(
    data: Paths,
    valid: Paths,
    text: Paths,
    config: TextConfig,
    options: ReadOptions,
    seed: int,
    codec: Codec | None = None,
    grow: bool = False,
) -> Corpus:
    """Read, tokenise and index the files, or find that work in the cache.

    Without `valid`, `seed` picks the pairs to hold out. Without `codec`, one is built from `data` and `text`.
    With `grow`, the units that such a one would have are added to `codec`'s.
    """
    survey = Survey(data, valid, text, config, options, seed, codec.vocabulary if codec else None, grow)
    if not survey.report.valid_pairs:
        raise UserError(
            "the data has only one distinct pair, so none can be held out; add pairs, or pass --valid"
        )
    if grow or not codec:
        codec = Codec(survey.vocabulary)
    train, held_out, sentences = (PairSet(survey, role, codec) for role in ("train", "valid", "text"))
    return Corpus(train, held_out, sentences or None, codec, survey.report, survey.fingerprint)
