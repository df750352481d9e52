"""Conversations in plain text."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, groupby, pairwise

from aelfast.text.readers.dialogue import Dialogues, Turn
from aelfast.text.readers.files import Input

END_OF_TURN = "__eou__"  # DailyDialog's, in place of a tab
PARLAI = re.compile(r'(?m)^(?=(?:.*\t)?"?text:)(?:.*\t)? ?"?(?:labels|eval_labels|episode_done):')
NUMBERED = re.compile(r"(?=(?s:.*)\t)1 .*\n+2 .*\n+3 .*\n+[14] ")  # its older form, as in Persona-Chat
_TIME = r"\[?\d[\d/.:, -]{3,24}(?:\s?[AaPp][Mm])?\]?[ -]{0,3}"
_SPEAKER = re.compile(rf"\s*(?:{_TIME})?<?([^\W\d_][\w .#-]{{0,23}}?)\s*(?:[:>]\s|:$|：|:(?=[^\x00-\x7f]))")
_TABLE = re.compile(rf' {END_OF_TURN} ?"(?:[\t,;]|$)| {END_OF_TURN}[,;"]')  # as a spreadsheet saves it
_RULE = re.compile(r"\s*(?:[-=*#_]{3,}\s*)?")  # an empty line or a rule such as --- ends a conversation


def has_speakers(lines: Sequence[str]) -> bool:
    """Whether nearly every line starts with a label such as `User:`, of which there are few."""
    matches = [_SPEAKER.match(line) for line in lines if not _RULE.fullmatch(line)]
    labels = [match[1] for match in matches if match]
    return len(labels) >= 0.8 * len(matches) and 2 <= len(set(labels)) <= max(2, len(labels) / 2)


def _has_episodes(file: Input) -> bool:
    """Whether a line E starts each conversation and M each turn, as in Chinese .conv corpora."""
    marks = [line.rstrip()[:2] for line in file.head if line.strip()]
    return {"E", "M "} <= set(marks) and sum(mark in ("E", "M ", "M") for mark in marks) > 0.9 * len(marks)


def shows_conversations(file: Input, alone: bool) -> bool:
    """Parallel files have empty lines too, so those count only where no second such file was given."""
    blocks = sum(not between for between, _ in groupby(file.head, lambda line: bool(_RULE.fullmatch(line))))
    return has_speakers(file.head) or _has_episodes(file) or (alone and blocks > max(1, len(file.head) / 200))


def _has_numbers(rows: Sequence[Sequence[str]]) -> bool:
    """Whether a column, counted from either end, has no letter below a possible header."""
    body = rows[1:] if len(rows) > 2 else rows
    columns = chain(zip(*body, strict=False), zip(*map(reversed, body), strict=False))
    return any(not any(map(str.isalpha, "".join(column))) for column in columns)


def holds_only_turns(file: Input) -> bool:
    """Whether tabbed lines are conversations: some have over two cells, and no column is an id or a label."""
    rows = [line.rstrip().split("\t") for line in file.head if line.strip()]
    columns = zip(*rows, strict=True) if len(set(map(len, rows))) == 1 else ()
    labelled = any(len(set(column)) < min(20, len(rows) / 10) for column in columns)
    return max(map(len, rows), default=0) > 2 and not labelled and not _has_numbers(rows)


def marks_turns(file: Input) -> bool:
    return sum(END_OF_TURN in line for line in file.head) > sum(map(bool, file.head)) / 2


def _turns_of(line: str) -> list[str]:
    """DailyDialog's turns may stand between columns of ids and labels, and below a header."""
    cells = [cell.rstrip() for cell in line.split("\t") if any(map(str.isalpha, cell))]
    marked = [cell for cell in cells if END_OF_TURN in cell]
    cells = cells if marked and not marked[-1].endswith(END_OF_TURN) else marked or [line]
    return [turn for cell in cells for turn in cell.removesuffix(END_OF_TURN).split(END_OF_TURN)]


def read_conversations(file: Input) -> Dialogues:
    """One conversation a line."""
    split = _turns_of if marks_turns(file) else lambda line: line.rstrip().split("\t")
    rows = [split(line) for line in file.head if line.strip()]
    if file.options.check and (_TABLE.search("".join(file.head)) or (rows[1:] and _has_numbers(rows))):
        raise file.error(1, "starts a table with quoted cells or a column of numbers, which are not turns")
    return ([Turn(number, text) for text in split(line)] for number, line in file.filled_lines())


def read_turns(file: Input) -> Dialogues:
    """One turn a line, with or without its speaker."""
    numbered: Iterable[tuple[int, str]] = enumerate(file.lines(), 1)
    if _has_episodes(file):
        numbered = ((number, line[1:]) for number, line in numbered if line.strip())
    labelled = has_speakers(file.head) and not _has_episodes(file)
    if labelled and not any(_SPEAKER.match(one) and _SPEAKER.match(two) for one, two in pairwise(file.head)):
        # An empty line follows every turn, so it takes a second one to end a conversation.
        both = pairwise(chain([(0, "")], numbered))
        numbered = (this for (_, above), this in both if this[1].strip() or not above.strip())
    for between, lines in groupby(numbered, key=lambda item: bool(_RULE.fullmatch(item[1]))):
        turns: list[Turn] = []
        for number, line in () if between else lines:
            if labelled and (match := _SPEAKER.match(line)):
                turns.append(Turn(number, line[match.end() :], match[1].lower()))
            elif labelled and not turns:
                file.drops.add("without a speaker", number)
            else:  # among labelled lines, this one continues the turn above
                turns.append(Turn(number, line, turns[-1].speaker if turns else None))
        yield turns


def read_parlai(file: Input) -> Dialogues:
    """An example a line, as `name:value` fields between tabs. Of several labels, the first is taken."""
    for number, line in file.filled_lines():
        line = re.sub(r"^\d+ (.*?)\t", r"text:\1\tlabels:", line)
        cells = (cell[1:-1].replace('""', '"') if cell[:1] == '"' else cell for cell in line.split("\t"))
        fields = dict(cell.strip().partition(":")[::2] for cell in cells)
        query = re.sub(r"^.*persona: .*?(?:\\n|$)|^__SILENCE__$", "", fields.get("text", ""))
        sides = query, fields.get("labels", fields.get("eval_labels", "")).partition("|")[0]
        query, response = (re.sub(r"\\[ntr]", " ", side).replace("__PIPE__", "|") for side in sides)
        yield number, query, response
