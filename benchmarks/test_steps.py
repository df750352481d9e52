"""Whole training steps: batching, forward, backward, clipping and the optimiser.

The rival is our own trainer with stock PyTorch in the place of each of our ops. So it packs its sequences,
skips finished rows, and has the same discriminator and sparse embedding gradient, and torch's fused Adam.
Both sides take the full softmax; benchmarks/training times the sampled one. On a GPU the rival is also
replayed in our trainer's CUDA graphs, eager and compiled; the host drives only its completions.

The work is that of the papers: pairs of any length, gan-ael-paper's rollouts as long as the real replies,
and Adver-REGS with five steps of the discriminator on samples, and rewards from completions.
"""

import copy
import gc
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from aelfast import models
from aelfast.decoding.rules import Hypothesis, to_tokens
from aelfast.doctor.timing import Work, alone
from aelfast.text.batches import Tokens
from aelfast.text.corpus import prepare
from aelfast.text.readers import ReadOptions
from aelfast.text.vocabulary import END
from aelfast.training.cluster import Cluster
from aelfast.training.recipe import resolve
from aelfast.training.stages import build_stages
from aelfast.training.stages.adversarial import Adversarial
from aelfast.training.steps import Stepper
from aelfast.training.validation import Validation
from benchmarks import inputs, stock, stock_decoding, stock_models
from benchmarks.harness import Contest, Tally, peak_megabytes
from benchmarks.inputs import Shape, forward_and_backward
from benchmarks.stock_models import Ops

KIMS_VOCABULARY = 55_568


def best_ops(contest: Contest, shape: Shape, stage: str) -> dict[str, Callable[..., object]]:
    """The fastest stock form of each op that `stage` calls, at about the rows that it has there."""
    hidden, weight, embedding, bias = inputs.tables(shape, contest.device, contest.dtype)
    targets, some = inputs.word_ids(shape.words, shape.rows).to(contest.device), hidden[:32].clone()
    # F.linear_cross_entropy cannot give the rows' own losses, and never won here.
    losses = {name: op for name, op in stock.losses(shape.rows, shape.words).items() if "linear_" not in name}
    learned = [hidden, weight, bias] if stage == "mle" else [hidden]
    heats = {"loss": (losses, lambda op: forward_and_backward(op, [hidden, weight, bias, targets], learned))}
    rows = hidden[:320].clone()
    if stage == "ael":
        embed = partial(forward_and_backward, inputs=[some, weight, embedding, bias], wanted=[some])
        heats["embed"] = stock.embedders(shape.words), embed
        heats["topk"] = stock.topks(shape.words), lambda op: partial(op, rows, weight, bias, 10)
    if stage == "regs":
        heats["sample"] = stock.samplers(shape.words), lambda op: partial(op, rows, weight, bias)
    best = {}
    for op, (rivals, heat) in heats.items():
        name = min(rivals, key=lambda name: alone(heat(rivals[name]), contest.device))
        contest.benchmark.extra_info[f"stock_{op}"], best[op] = name, rivals[name]
    return best


class OneAtATime:
    """Trainers of which one at a time is on the GPU. A side's first call after another's makes it anew."""

    def __init__(self, make: Callable[..., Work]) -> None:
        self.make = make
        self.resident: dict[object, Work] = {}

    def side(self, *arguments: object) -> Work:
        key = object()

        def step() -> None:
            if key not in self.resident:
                self.resident.clear()
                gc.collect()
                torch.cuda.empty_cache()
                self.resident[key] = self.make(*arguments)
            self.resident[key]()

        return step


def graphed_search(stage: Adversarial, dtype: torch.dtype) -> Callable[[Tokens], Tokens]:
    """The stage's beam search in stock PyTorch, with a CUDA graph for each step."""
    plain = stock_decoding.Stock(stage.generator, stage.plain_search, dtype, torch.float32)
    search = stock_decoding.Graphed(plain, stage.settings.batch_size)
    return lambda queries: to_tokens([Hypothesis(ids, 0.0) for ids in search(queries)])


def variants(ops: Ops, recipe: str, stage: str) -> dict[str, Ops]:
    rivals = {"each op's best": ops}
    if recipe == "mixed":
        rivals["each op's best, compiled attention"] = ops._replace(
            attention_step=torch.compile(stock.attention_step, dynamic=True)
        )
    if stage == "ael":  # As rows finish, the best form changes.
        rivals["each op's best, eager embedding"] = ops._replace(embed=stock.embed)
    return rivals


@pytest.mark.parametrize(
    ("recipe", "stage", "target", "gpu_target"),
    [
        pytest.param("seq2seq", "mle", 2, 2, id="MLE, 128 pairs"),
        pytest.param("gan-ael-paper", "ael", 4, 3, id="gan-ael-paper, 64 pairs"),
        pytest.param("gan-ael", "ael", 3, 2.5, id="gan-ael, 64 pairs"),
        pytest.param("adver-regs", "regs", 2, 2.5, id="adver-regs, 64 pairs"),
        pytest.param("mixed", "mle", 2, 3, id=f"mixed, 32 pairs, V={KIMS_VOCABULARY}"),
    ],
)
def test_step(
    contest: Contest, corpus_file: Path, recipe: str, stage: str, target: float, gpu_target: float
) -> None:
    settings = {"text.min_count": 1, "machine.device": "cpu" if contest.device.type == "cpu" else "auto"}
    settings |= {"training.softmax": "full"}
    # The stock models have no form of the matcher's term, and steering's measurements are a validation.
    settings |= {"ael.matcher_weight": 0, "ael.longest_rollout": 0, "ael.steering": False}
    settings |= {"text.min_length": 1, "regs.reward": "completions", "regs.discriminator_steps": 5}
    settings |= {"regs.beam_share": 0} | ({"ael.stop_at_end": False} if recipe == "gan-ael-paper" else {})
    settings |= {"text.max_vocabulary": KIMS_VOCABULARY} if recipe == "mixed" else {}
    config, data = resolve(recipe, settings), [str(corpus_file)]
    corpus = prepare(data, data, [], config.text, ReadOptions(), 0)
    start = models.build(config.model, corpus.codec)
    start.initialise(torch.as_tensor(corpus.train.reply_counts()), corpus.codec)
    weight, bias = start.generator.projection.weight.data, start.generator.projection.bias.data
    if recipe != "mixed":
        # As trained weights do, these spread the logits, and end a reply after some ten words.
        weight.normal_(0, 3 / weight.shape[1] ** 0.5)
        weight[END], bias[END] = 0, -2.0 if stage == "regs" else -3.3
    start.to(contest.device)

    # Every side repeats one batch and its noise, at a rate too small to change the work.
    rows = corpus.train.indices(0, getattr(config, stage).batch_size, 0)
    corpus.train.indices = lambda *_: rows

    def work(dtype: torch.dtype, ops: Ops | None = None, graphs: bool = False) -> Work:
        networks, cluster, steps = copy.deepcopy(start), Cluster(config.machine), count()
        cluster.dtype, cluster.cuda_graphs = dtype, graphs
        if ops:
            stock_models.adopt(networks.generator, ops)
        stages = build_stages(config, networks, corpus, Validation(corpus.valid, config.training, cluster))
        stepper = Stepper(stages[config.stages.index(stage)], cluster)
        for optimizer in stepper.optimizers.values() if ops else ():
            optimizer.on_kernel.clear()
        if ops and graphs and stage == "ael" and config.ael.search_weight:
            stepper.stage.search = graphed_search(stepper.stage, dtype)
        cluster.seed = lambda *_: Cluster.seed(cluster, 0)

        def step() -> None:
            assert stepper.step(next(steps), 1e-6).finite

        # Two rounds of the stage's kinds of step, after which each has been captured.
        for _ in range(graphs * 2 * (config.ael.discriminator_every if stage == "ael" else 1)):
            step()
            torch.cuda.empty_cache()
        assert not graphs or stepper.graphs.captured
        return step

    on_gpu = contest.device.type == "cuda"
    side = OneAtATime(work).side if on_gpu else work
    if on_gpu:  # Without graphs the host is the limit, and no other form of an op has fewer launches.
        ops, compiled = stock_models.for_graphs(compiled=False), stock_models.for_graphs(compiled=True)
        works = {
            "eager": side(contest.dtype, ops),
            "eager, in our CUDA graphs": side(contest.dtype, ops, True),
            "compiled, in our CUDA graphs": side(contest.dtype, compiled, True),
        }
    else:
        shape = Shape(int(corpus.train.batch(rows).reply.lengths.sum()), *weight.shape)
        ops = Ops(**best_ops(contest, shape, stage))
        works = {name: side(contest.dtype, own) for name, own in variants(ops, recipe, stage).items()}
    tally = Tally()
    side(contest.dtype, Ops(*map(tally.counting, ops[:4])))()
    # For Adver-REGS, that would take a CPU minutes.
    plain = side(torch.float32, Ops()) if contest.with_plain and stage != "regs" else None
    ours = work(contest.dtype, graphs=on_gpu)
    contest(ours, works, plain=plain, target=target, gpu_target=gpu_target, **vars(tally))
    if on_gpu:
        info = contest.benchmark.extra_info
        info["speedup_over_eager"] = info["alone_ms"]["eager"] / info["ms"]
        # A replay allocates nothing, so the memory is that of both sides without graphs.
        for name, step in ("megabytes", side(contest.dtype)), ("rival_megabytes", works["eager"]):
            step()
            info[name] = peak_megabytes(step, contest.device)
