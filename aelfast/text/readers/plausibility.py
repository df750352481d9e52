"""Telling dialogue from what a file of another kind gives when it is read as dialogue."""

import re
from collections import Counter
from collections.abc import Sequence

from aelfast.text.readers.dialogue import ASSISTANTS, USERS, Pair
from aelfast.text.readers.plain import has_speakers

_NUMBER = re.compile(r"(?i)[\[(#]?[-+$]?\d[\d\s.,:/>+%TZ\])-]*+([ap]m)?\Z")  # or a date or a time
_PREFIX = re.compile(r"[^\s:：]*+[:：]|\S++(?=\s)")


def implausible(pairs: Sequence[Pair]) -> str | None:
    """Why these are not dialogue, if they are not. A few pairs may share by chance what many cannot."""
    queries, responses = [pair[1].strip() for pair in pairs], [pair[2].strip() for pair in pairs]
    asked, answered = (sum(bool(_NUMBER.match(text)) for text in side) for side in (queries, responses))
    sums = sum(bool(re.search(r"\d", query)) for query in queries) > len(pairs) / 2  # which numbers do answer
    if asked > len(pairs) / 2 or (answered > max(4, 0.9 * len(pairs)) and not sums):
        return "one side is mostly numbers or times"
    for side, other in ((queries, responses), (responses, queries)):
        values = {text.lower() for text in side}
        roles = values & USERS and values & ASSISTANTS and values <= USERS | ASSISTANTS and len(side) > 2
        if roles or (1 < len(values) <= min(10, len(set(other)) / 25) and all(map(str.isidentifier, values))):
            return f"one side has only {len(values)} values, as labels or speakers do"
    turns = list(dict.fromkeys(queries + responses))
    starts = (match[0] for match in map(_PREFIX.match, turns) if match)
    prefixes = Counter(start if start[0].isalpha() else re.sub(r"\d+", "0", start) for start in starts)
    prefix, count = max(prefixes.items(), key=lambda item: item[1], default=("", 0))
    if count >= max(0.9 * len(turns), 20 if prefix[-1:].isalpha() else 4):
        return f"nearly every turn starts with {prefix!r}"
    return "the turns start with speakers' labels" if len(turns) > 3 and has_speakers(turns) else None
