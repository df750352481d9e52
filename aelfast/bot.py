"""A trained run, ready to answer."""

import math
import os
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
import torch

from aelfast import kernels, schema
from aelfast.decoding import DecodeConfig, Decoder
from aelfast.decoding.config import RERANKING
from aelfast.errors import UserError
from aelfast.models import Networks, build
from aelfast.runs import Run
from aelfast.text.batches import Batch
from aelfast.text.codec import Codec
from aelfast.text.vocabulary import UNK

T = TypeVar("T")

# Queries in a batch at a beam of 5. More would take memory and gain no speed.
BATCH_SIZE = 64
# Above this share of unknown words in the replies, a perplexity comes with a warning.
MANY_UNKNOWN = 0.05
# Like a temperature, any of these turns reranking off.
_NOT_RERANKING = ("sample", "beam", "length_penalty", "length_bonus", "mmi_weight")


class Reply(NamedTuple):
    """A reply's `text`, and the `score` by which the decoder judged it. Higher is better."""

    text: str
    score: float


class Bot:
    """Answers queries. Methods that take `**decoding` accept any field of `DecodeConfig`.

    Random choices go on from call to call, starting at the run's seed; a call given `seed` starts afresh.
    """

    def __init__(self, run: Run, device: torch.device, **decoding: Any) -> None:
        self.run, self.config, self.device = run, run.config, device
        # A run that is still training answers by its beam until its matcher is ready.
        best_of = run.config.decoding.best_of if "matcher" in run.summary().ended else 0
        self.decoding = _override(replace(run.config.decoding, best_of=best_of), decoding)
        self.codec = run.codec()
        self.networks = _load_networks(run, self.codec).to(device).eval().requires_grad_(False)
        self.precision = kernels.precision(device)
        machine = run.config.machine
        tolerance = None if machine.precision == "float32" else kernels.tolerance(device)
        self.tolerance = tolerance if machine.int8 else 0.0
        models = self.networks.generator, self.networks.language_model
        self._decoder = Decoder(*models, self.precision, self.networks.matcher, self.tolerance)
        self._random = np.random.default_rng(self.decoding.seed)

    def reply(self, queries: Iterable[str], *, batch_size: int | None = None, **decoding: Any) -> list[str]:
        """One reply to each query. A blank query gets an empty one."""
        return list(self.stream(queries, batch_size=batch_size, **decoding))

    def stream(
        self, queries: Iterable[str], *, batch_size: int | None = None, **decoding: Any
    ) -> Iterator[str]:
        """As `reply`, giving each batch's replies before it decodes the next."""
        return (reply.text for reply in self.scored(queries, batch_size=batch_size, **decoding))

    def scored(
        self, queries: Iterable[str], *, batch_size: int | None = None, **decoding: Any
    ) -> Iterator[Reply]:
        """As `stream`, with each reply's score. That of a blank query's is -inf."""
        config, random = self._settings(decoding)
        texts = _texts(queries)
        replies = (
            Reply(self.codec.decode(reply.ids), reply.score)
            for part in _parts(filter(str.strip, texts), batch_size, config)
            for reply in self._decoder.reply(self.codec.encode_queries(part).to(self.device), config, random)
        )
        return (next(replies) if text.strip() else Reply("", -math.inf) for text in texts)

    def n_best(
        self, queries: Iterable[str], n: int, *, batch_size: int | None = None, **decoding: Any
    ) -> list[list[str]]:
        """For each query, up to `n` best replies of the beam or of reranking, best first; or `n` samples."""
        config, random = self._settings({**decoding, "n_best": n})
        texts = _texts(queries)
        lists = (
            [self.codec.decode(reply.ids) for reply in found]
            for part in _parts(filter(str.strip, texts), batch_size, config)
            for found in self._decoder.n_best(self.codec.encode_queries(part).to(self.device), config, random)
        )
        return [next(lists) if text.strip() else [] for text in texts]

    def losses(self, pairs: Iterable[tuple[str, str]]) -> tuple[list[float], list[int]]:
        """Each (query, reply) pair's negative log-likelihood, and its units with the end word."""
        return self._losses(pairs)[:2]

    def _losses(self, pairs: Iterable[tuple[str, str]]) -> tuple[list[float], list[int], int]:
        """As `losses`, and how many of the replies' units are the unknown word."""
        losses, counts, unknown = [], [], 0
        for part in _parts(_pairs(pairs), BATCH_SIZE, self.decoding):
            queries, replies = zip(*part, strict=True)
            batch = Batch(self.codec.encode_queries(queries), self.codec.encode_replies(replies))
            with torch.autocast(self.device.type, self.precision, enabled=self.precision != torch.float32):
                log_probs = self.networks.generator.score(
                    batch.to(self.device), self._decoder.output
                ).log_probs
            losses += (-log_probs.sum(1)).tolist()
            counts += batch.reply.lengths.tolist()
            unknown += int((batch.reply.ids == UNK).sum())
        return losses, counts, unknown

    def perplexity(self, pairs: Iterable[tuple[str, str]]) -> float:
        """The perplexity of the replies of (query, reply) `pairs`, per unit of the model's own.

        It is infinite if a float cannot hold it.
        """
        losses, counts, unknown = self._losses(pairs)
        if not counts:
            raise UserError("perplexity needs at least one pair")
        if (share := unknown / sum(counts)) > MANY_UNKNOWN:
            warnings.warn(
                f"{share:.0%} of the replies' units are unknown to the model. They all count as one word, "
                "so the perplexity flatters it",
                stacklevel=2,
            )
        return torch.tensor(math.fsum(losses) / sum(counts), dtype=torch.float64).exp().item()

    def describe(self) -> str:
        """The device, precision and back end."""
        precision = kernels.describe_precision(self.device, self.precision, self.tolerance)
        return f"{self.device}, {precision}, {kernels.describe(self.device)}"

    def _settings(self, decoding: dict[str, Any]) -> tuple[DecodeConfig, np.random.Generator]:
        config = _override(self.decoding, decoding)
        return config, np.random.default_rng(config.seed) if "seed" in decoding else self._random


def load(run: str | os.PathLike[str], device: str | torch.device | None = None, **decoding: Any) -> Bot:
    """Open the run folder `run`, on a GPU if there is one. `decoding` overrides the run's own settings."""
    return Bot(Run.open(run), _choose_device(device), **decoding)


def _choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from None


def _load_networks(run: Run, codec: Codec) -> Networks:
    weights = run.weights()
    # A run that is still training may not have reached the others, and replies do not need them.
    config = replace(run.config.model, discriminator=False, baseline=False)
    # On the meta device nothing is allocated, or drawn at random, only to be replaced.
    with torch.device("meta"):
        networks = build(config, codec)
    shapes = {name: tensor.shape for name, tensor in networks.state_dict().items()}
    for name, shape in shapes.items():
        if name not in weights or weights[name].shape != shape:
            raise UserError(f"the weights in {run.path} do not fit its config and vocabulary, at {name}")
    networks.load_state_dict({name: weights[name].float() for name in shapes}, assign=True)
    return networks


def _override(config: DecodeConfig, settings: dict[str, Any]) -> DecodeConfig:
    names = [field.name for field in fields(config)]
    if unknown := sorted(settings.keys() - set(names)):
        raise UserError(f"{unknown[0]} is not a decoding setting; they are {', '.join(names)}")
    # Whoever asks for a temperature or a beam expects it to take effect, whichever way the run decodes.
    sampling, searching = settings.keys() & {"temperature", "top_k", "top_p"}, settings.keys() & {"beam"}
    others = sampling | {name for name in _NOT_RERANKING if settings.get(name)}
    if reranking := {
        name for name in RERANKING if name in settings and (name != "best_of" or settings[name])
    }:
        if others:
            raise UserError(f"{min(others)} has no effect on reranking, which {min(reranking)} is for")
        if not settings.get("best_of", config.best_of):
            raise UserError(f"{min(reranking)} has no effect unless best_of is set")
        settings = {"sample": False, **settings}
    elif others:
        settings = {**settings, "best_of": 0}
    if sampling or searching:
        settings = {"sample": bool(sampling), **settings}
        if unused := searching if settings["sample"] else sampling:
            way = "sampling" if settings["sample"] else "beam search"
            raise UserError(f"{min(unused)} has no effect on {way}; give the settings of one or the other")
    return replace(config, **settings)


def _items(items: Iterable[Any], name: str, kind: str) -> Iterator[tuple[int, Any]]:
    """The numbered `items`. A string or a dict would be taken for its letters or its keys."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(
            f"{name} must be a list of {kind}, not the {type(items).__name__} {reprlib.repr(items)}"
        )
    return enumerate(items)


def _texts(texts: Iterable[str], name: str = "queries") -> list[str]:
    found = []
    for index, text in _items(texts, name, "strings"):
        if not isinstance(text, str):
            advice = "; of a conversation, give the last message's text" * isinstance(text, Mapping | list)
            raise TypeError(f"{name}[{index}] must be a string, not {reprlib.repr(text)}{advice}")
        found.append(text)
    return found


def _pairs(pairs: Iterable[tuple[str, str]]) -> Iterator[list[str]]:
    for index, pair in _items(pairs, "pairs", "(query, reply) tuples"):
        if len(texts := _texts(pair, f"pairs[{index}]")) != 2:
            raise TypeError(f"pairs[{index}] must be a query and a reply, not {len(texts)} strings")
        yield texts


def _parts(items: Iterable[T], size: int | None, config: DecodeConfig) -> Iterator[Sequence[T]]:
    if size is None:
        size = max(1, BATCH_SIZE * 5 // max(config.beam, config.n_best, config.best_of))
    size = schema.convert(size, Annotated[int, schema.Range(1, 10**9)], "the batch size")
    source = iter(items)
    while part := list(islice(source, size)):
        yield part
