"""What the names of a table's columns, or of a record's fields, say that they hold."""

import re
import unicodedata
from collections.abc import Sequence

from aelfast.text.readers.options import ReadOptions

# As `_key` spells them. Among a log's columns, the earlier name is preferred.
NAMES = {
    "query": """q query question prompt input instruction context source src post utterance request message
        user human customer text userinput usermessage inputtext sourcetext questiontext 질문 问题 问 提问""",
    "response": """a response reply answer completion output target tgt trg assistant bot chatbot agent gpt
        botresponse outputtext targettext answertext responsetext 답변 대답 응답 回答 答案 答 回复""",
    "text": "content value text message utterance body msg messagetext sentence 발화 내용 内容 消息",
    "speaker": """role from speaker sender author speakerid speakeridx senderid authorid 화자 角色 说话人
        agent name user username userid""",
    "conversation": """conversationid convid dialogueid dialogid sessionid threadid chatid ticketid channelid
        conversation conv dialogue dialog session thread chat channel""",
    "order": """turn turnid turnindex turnnumber utteranceid utteranceidx messageindex seq
        timestamp createdat sentat datetime time date""",
}
# These often name something else, such as a passage or an author, so any other name wins over them.
_VAGUE = frozenset(["context", "text", "source", "user", "customer", "agent", "bot", "target", "name"])
_PAIR = "; if a row is a pair, choose two with --query-column and --response-column"
_ADVICE = ("", "", _PAIR, _PAIR + "; if it is a message, name its columns conversation_id, speaker and text")


def singular(name: str) -> str:
    return name if len(name) < 4 else re.sub("ies$", "y", name).removesuffix("s")


def _key(name: str) -> str:
    """A name without case, spaces, punctuation and plural ending."""
    return singular(re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name[:200]).lower()))


def listing(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")


class Layout:
    """Whether rows with these names are pairs or messages, and the candidates for each role's column."""

    def __init__(self, names: Sequence[str], options: ReadOptions, in_conversation: bool = False) -> None:
        self.names, self._keys = names, [_key(name) for name in names]
        self._chosen = {"query": options.query_column, "response": options.response_column}
        found = map(self._find, NAMES)
        self.query, self.response, self.text, self.speaker, self.conversation, self.order = found
        responses = {self._keys[index] for index in self.response}
        self.vague = responses <= _VAGUE and not options.chosen
        paired, grouped = bool(self.query and self.response), bool(in_conversation or self.conversation)
        spoken = grouped or any(self._keys[index] not in _VAGUE for index in self.speaker)
        unpaired = not paired or (grouped and responses == {"agent"})  # in a log, "agent" names the speaker
        self.is_message = bool(self.text and spoken and unpaired and not options.chosen)
        self.problem = None if self.is_message else self._problem()
        self.is_pair = paired and not self.is_message

    def _find(self, role: str) -> list[int]:
        chosen, keys = self._chosen.get(role), list(enumerate(self._keys))
        if chosen and chosen.isdecimal():
            return [index for index, _ in keys if str(index + 1) == chosen]
        if chosen:
            exact = [index for index, name in enumerate(self.names) if name == chosen]
            return exact or [index for index, key in keys if key and key == _key(chosen)]
        found = [index for name in NAMES[role].split() for index, key in keys if key == name]
        return [index for index in found if self._keys[index] not in _VAGUE or role == "text"] or found

    def _problem(self) -> str | None:
        for side, found in (("query", self.query), ("response", self.response)):
            if len(found) != 1 or (side == "response" and found == self.query):
                what = f"column {self._chosen[side]!r}" if self._chosen[side] else f"{side} column"
                count, advice = "more than one" if found[1:] else "no", _ADVICE[min(len(self.names), 3)]
                return f"has {count} {what} among {listing(self.names)}{advice}"
        return None
