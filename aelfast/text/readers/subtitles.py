"""SubRip, WebVTT and SubStation subtitles."""

import html
import re

from aelfast.errors import UserError
from aelfast.text.readers.dialogue import Dialogues, Turn
from aelfast.text.readers.files import Input

MARKER = re.compile(r"\s*(?:(?P<vtt>WEBVTT)|(?P<ass>\[Script Info])|(?P<srt>(?:.*\n+){0,3}[\d:,. ]{8,}-->))")
_GAP = 5_000  # milliseconds of silence that end a conversation
_UNSPOKEN = re.compile(r"<(?!v[ .])[/\w][^<>]*>|\[[^\[\]]*]|\([^()]*\)|（[^（）]*）|[♪♫][^♪♫]*[♪♫]?")
_DASH = r"^ *(?:[-‐–—](?!-)|>>+)|(?<=[.?!。？！]) [-–—] "
_NAME = r"<v\S* ([^<>]+)>|([A-Z][A-Z\d .#'-]{1,23}):\s"  # WebVTT's voice, or a name in capitals
_NEW_TURN = re.compile(rf"(?m)(?:{_DASH}|^ *|(?=<v))\s?(?:{_NAME})|{_DASH}")


def _continues(above: str, text: str) -> bool:
    """Whether `text` goes on with a sentence that `above` left open."""
    unfinished = above.endswith("...") or not above.endswith((".", "?", "!"))
    return above.endswith((",", "，", "、")) or (unfinished and text.lstrip(".… ")[:1].islower())


def read_subtitles(file: Input) -> Dialogues:
    """A cue is a turn, unless it continues a sentence or a named speaker, or dashes divide it."""
    import pysubs2

    text = re.sub(r"\n\s*\n", "\n\n", file.text())
    if re.search(r"\d><c>", text):
        raise UserError(f"{file.path} has automatic captions, which do not show where a turn ends")
    kind = marker.lastgroup if (marker := MARKER.match(text)) else "srt"
    try:
        cues = pysubs2.SSAFile.from_string(text, kind, keep_html_tags=True).get_text_events()
    except (pysubs2.Pysubs2Error, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{file.path} is not a readable subtitle file ({error})") from error
    turns: list[Turn] = []
    end = 0
    for number, cue in sorted(enumerate(cues, 1), key=lambda item: item[1].start):
        if re.search(r"\d *--> *\d", cue.text):
            raise file.error(number, "is followed by a cue whose times cannot be read")
        shown = cue.plaintext.partition("\n\n")[0]  # the rest is a note, or the next cue's name
        parts = [None, None, *_NEW_TURN.split(html.unescape(_UNSPOKEN.sub("", shown)))]
        for index, (voice, name, said) in enumerate(zip(parts[::3], parts[1::3], parts[2::3], strict=True)):
            if not (said := str(said).strip()):
                continue
            if cue.start - end > _GAP:
                yield turns
                turns = []
            same = turns and not index and _continues(turns[-1].text, said)
            speaker = voice or name or cue.name or (turns[-1].speaker if same else f"{number}.{index}")
            turns.append(Turn(number, said, str(speaker).lower()))
            end = max(end, cue.end)
    yield turns
