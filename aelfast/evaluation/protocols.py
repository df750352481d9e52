"""The two papers' blind ratings, as a dialogue in the terminal. No system's name is ever shown."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from aelfast.bot import Bot
from aelfast.errors import UserError
from aelfast.evaluation import ratings
from aelfast.evaluation.ratings import Rating, System
from aelfast.prompt import ask
from aelfast.runs.folder import WEIGHTS
from aelfast.terminal import printable, say
from aelfast.text.analysers import normalise

REPLIES_SHOWN = 10

_PAIR_GUIDE = ["Choose the list that is more relevant or, if they tie, the more diverse one."]
_SCORE_GUIDE = [
    "Syntax:  0 many grammatical errors, 1 a few, 2 none.",
    "Meaning: 0 unrelated to the query, 1 partly related, 2 fully related.",
]


class _Skip(Exception):
    pass


def _identify(name: str, bot: Bot) -> System:
    with (bot.run.path / WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    # Settings that have no effect are left out, so stored ratings go on naming the same systems.
    settings = (f"{name}={value!r}" for name, value in bot.decoding.in_use().items())
    digest.update(f"DecodeConfig({', '.join(settings)})".encode())
    return System(name, digest.hexdigest()[:16])


def _seed(bot: Bot, query: str) -> int:
    """Every rater sees the same samples. Reranking has fixed replies already: those that users get."""
    reranks = bot.decoding.best_of and not bot.decoding.sample
    return bot.decoding.seed if reranks else random.Random(query).getrandbits(32)


class Session:
    """One rater at work. With `pairwise`, Xu et al.'s comparison of two bots; else Kim et al.'s scores."""

    def __init__(self, bots: Mapping[str, Bot], path: Path, rater: str, *, pairwise: bool) -> None:
        self.bots = {_identify(name, bot): bot for name, bot in bots.items()}
        if len({system.fingerprint for system in self.bots}) < len(bots):
            raise UserError("two of the runs have the same weights and decoding, so they would always tie")
        self.path, self.rater, self.pairwise = path, rater, pairwise
        # Find out now, not after the first answer, whether the file can be written.
        path.open("ab").close()
        self._done = {_key(r.query, r.systems) for r in ratings.read([path]) if r.rater == rater}
        # Unseeded, or every rater would meet each system on the same side.
        self._random = random.SystemRandom()

    def rate(self, queries: Sequence[str] | None) -> None:
        """Go through those `queries` that are not yet rated or, if None, those that the rater types."""
        for line in _PAIR_GUIDE if self.pairwise else _SCORE_GUIDE:
            say(line)
        say(f"Type s to skip and q to stop. Each answer is saved at once, in {self.path}.")
        try:
            for query in self._typed() if queries is None else self._given(queries):
                for systems in self._tasks(query):
                    self._rate_one(query, systems)
        except (EOFError, KeyboardInterrupt):
            say("")
            say("Stopped. The same command goes on from here.")

    def _given(self, queries: Sequence[str]) -> Iterator[str]:
        left = [(number, query) for number, query in enumerate(queries, 1) if self._tasks(query)]
        if done := len(queries) - len(left):
            say(f"{self.rater} has rated {done} of the {len(queries)} queries already.")
        for number, query in left:
            say("")
            say(f"{number} of {len(queries)}")
            yield query

    def _typed(self) -> Iterator[str]:
        while query := normalise(ask("Your query (nothing to stop): ")):
            if not self._tasks(query):
                say("You have rated that query already.")
            yield query

    def _tasks(self, query: str) -> list[list[System]]:
        """The systems of each rating that `query` still needs, in a random order."""
        systems = self._random.sample(list(self.bots), len(self.bots))
        tasks = [systems] if self.pairwise else [[system] for system in systems]
        return [task for task in tasks if _key(query, task) not in self._done]

    def _rate_one(self, query: str, systems: list[System]) -> None:
        bots = [self.bots[system] for system in systems]
        try:
            if self.pairwise:
                replies = [bot.n_best([query], REPLIES_SHOWN, seed=_seed(bot, query))[0] for bot in bots]
                answer = self._prefer(query, replies)
            else:
                replies = [bots[0].reply([query], seed=_seed(bots[0], query))]
                answer = self._score(query, replies[0][0])
        except _Skip:
            return
        ratings.append(self.path, Rating(self.rater, query, systems, replies, answer))
        self._done.add(_key(query, systems))

    def _prefer(self, query: str, replies: list[list[str]]) -> dict[str, object]:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, expand=True)
        for side in "AB":
            table.add_column(side, ratio=1, overflow="fold")
        table.add_row(*(Text("\n".join(f"- {printable(reply)}" for reply in side)) for side in replies))
        Console(stderr=True).print(table)
        say(f"Query: {query}")  # below the lists, which can be taller than the screen
        for criterion, question in zip(ratings.CRITERIA, ("More relevant", "More diverse"), strict=True):
            choice = self._choose(f"{question}: a, b or t for a tie? ", "abt")
            if choice < 2:
                return {"winner": choice, "criterion": criterion}
        return {"winner": None, "criterion": criterion}

    def _score(self, query: str, reply: str) -> dict[str, object]:
        say(f"Query: {query}")
        say(f"Reply: {reply}")
        return {aspect: self._choose(f"{aspect.title()}: 0, 1 or 2? ", "012") for aspect in ratings.ASPECTS}

    def _choose(self, prompt: str, keys: str) -> int:
        while (key := ask(prompt).strip().lower()) not in list(keys):
            if key == "q":
                raise EOFError
            if key == "s":
                raise _Skip
            say(f"Type one of {', '.join(keys)}; s to skip; or q to stop.")
        return keys.index(key)


def _key(query: str, systems: Iterable[System]) -> tuple[str, frozenset[str]]:
    return query, frozenset(system.fingerprint for system in systems)
