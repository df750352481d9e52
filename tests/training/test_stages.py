"""The stages' losses and the optimiser, against plain transcriptions."""

import numpy as np
import pytest
import torch

from aelfast.runs import Run
from aelfast.runs.config import GuardConfig, MachineConfig
from aelfast.text.batches import Batch, Tokens
from aelfast.text.vocabulary import END, UNK
from aelfast.training import guard
from aelfast.training.cluster import Cluster
from aelfast.training.stages.adversarial import Adversarial
from aelfast.training.stages.ael import Ael
from aelfast.training.stages.base import Totals
from aelfast.training.stages.likelihood import drop_words
from aelfast.training.steering import Steering
from aelfast.training.steps import Stepper
from aelfast.training.usage import Usage
from tests.helpers import train_tiny
from tests.training.support import changed, gradients, make_stage, records

ROWS = np.array([0, 12, 22, 30, 87])
QUIET = {"ael.noise_variance": 0.0, "ael.matcher_weight": 0.0}


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    assert any(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [("seq2seq", "mle"), ("mixed-lm", "lm_pretraining"), ("gan-ael", "ael"), ("gan-ael-paper", "ael")],
)
def test_replies_of_1_and_20_tokens_give_one_gradient_however_they_are_accumulated(tmp_path, recipe, name):
    pairs = [("hi there", "yes"), ("tell me more", " ".join(["very", "long"] * 10))]
    found = []
    for parts in (1, 2, 3):
        stepper = make_stage(tmp_path, recipe, name, QUIET | {"machine.accumulate": parts}, pairs)
        losses, _ = stepper.add_gradients(stepper.stage.phases(4)[0], np.arange(2))
        found.append(
            ({name: float(value) for name, value in losses.items()}, gradients(stepper.stage.networks))
        )
    for losses, accumulated in found[1:]:
        assert losses == pytest.approx(found[0][0], rel=1e-5)
        assert_same_gradients(accumulated, found[0][1])


@pytest.mark.parametrize("recipe", ["gan-ael", "gan-ael-paper"])
def test_each_player_gets_the_gradient_of_its_own_loss_alone(tmp_path, recipe):
    stepper = make_stage(tmp_path, recipe, "ael", QUIET | {"ael.search_weight": 0.0})
    stage, batch = stepper.stage, stepper.stage.pairs.batch(ROWS)
    stepper.add_gradients(stage.phases(4)[0], ROWS)
    found, generator, judge = gradients(stage.networks), stage.generator, stage.discriminator

    fake = stage.rollout(batch, Totals.of([batch]))
    query = judge.query_features(generator.embedding(batch.query.ids), batch.query.lengths)
    real = judge.reply_features(generator.embedding(batch.reply.ids), batch.reply.lengths)
    generated = judge.reply_features(fake.embeddings, fake.lengths)
    believed = judge(query, generated).sigmoid()
    if recipe == "gan-ael-paper":
        generators = (real - generated).norm(dim=1).mean()
    else:
        generators = -believed.log().mean() + 14 * generator.loss(batch)[0] / batch.reply.lengths.sum()
    judges = -(judge(query, real).sigmoid().log() + (1 - believed).log()).mean()
    stage.networks.zero_grad()
    generators.backward(inputs=list(generator.cell.parameters()), retain_graph=True)
    judges.backward(inputs=list(judge.parameters()))
    assert_same_gradients(found, gradients(stage.networks))


def test_without_its_own_end_a_rollout_is_as_long_as_the_real_reply(tmp_path):
    stage = make_stage(tmp_path, "gan-ael-paper", "ael", {"ael.stop_at_end": False}).stage
    batch = stage.pairs.batch(ROWS)
    assert torch.equal(stage.rollout(batch, Totals.of([batch])).lengths, batch.reply.lengths)


def test_the_papers_discriminator_steps_every_fifth_batch(tmp_path):
    stepper, moved = make_stage(tmp_path, "gan-ael-paper", "ael"), []
    weight = stepper.stage.discriminator.head[0].weight
    for step in range(10):
        before = weight.clone()
        stepper.step(step, 1.0)
        moved += [] if torch.equal(before, weight) else [step + 1]
    assert moved == [5, 10]


def test_the_search_term_trains_against_the_beams_replies(tmp_path):
    def surprise_after(weight):
        stepper = make_stage(
            tmp_path, "gan-ael", "ael", QUIET | {"ael.search_weight": weight, "ael.learning_rate": 0.01}
        )
        stage, queries = stepper.stage, stepper.stage.pairs.batch(np.arange(8)).query
        found = Batch(queries, stage.search(queries))
        stepper.step(0, 0.0)  # Only counts.
        stepper.step(1, 1.0)
        return stage.generator.loss(found)[0].item()

    assert surprise_after(1.0) > surprise_after(0.0)


def test_usage_is_the_fading_count_of_earlier_steps():
    usage = Usage(Cluster(MachineConfig(device="cpu")))
    replies = Tokens(torch.tensor([[5, 6, 7], [5, 6, 0], [6, 7, 9]]), torch.tensor([3, 2, 3]))
    usage.add(replies)
    assert not usage.of(replies).any()
    usage.end_step()
    assert usage.of(replies).tolist() == [[2, 2, 2], [2, 2, 0], [1, 2, 1]]
    usage.add(replies)
    usage.end_step()
    assert usage.of(replies)[2].tolist() == pytest.approx([1.9, 3.8, 1.9])


@pytest.mark.parametrize("reward", ["completions", "prefixes"])
def test_a_whole_replys_reward_is_the_discriminators_belief(tmp_path, reward):
    stage = make_stage(tmp_path, "adver-regs", "regs", {"regs.reward": reward}).stage
    batch = stage.pairs.batch(ROWS)
    rewards, lengths = stage.rewards(batch), batch.reply.lengths
    belief = stage.discriminator(stage.query_features(batch.query), stage.reply_features(batch.reply))
    torch.testing.assert_close(rewards[torch.arange(len(ROWS)), lengths - 1], belief.sigmoid())
    assert torch.equal((rewards > 0).sum(1), lengths)


def test_the_policy_learns_what_is_rewarded_and_the_baseline_its_mean(tmp_path, monkeypatch):
    settings = {"regs.learning_rate": 0.03, "regs.baseline_rate": 0.03, "regs.batch_size": 64}
    stepper = make_stage(tmp_path, "adver-regs", "regs", settings)
    stage, policy = stepper.stage, stepper.stage.phases(0)[-2]
    monkeypatch.setattr(stage, "phases", lambda step: [policy])
    monkeypatch.setattr(stage, "rewards", lambda sampled: (sampled.reply.ids % 2).float())
    # The decoder's state is all that is trained, so it must be able to sway the softmax.
    stage.generator.projection.weight.data *= 4
    steps = [stepper.step(step, 1.0).values for step in range(60)]
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.1
    batch = stage.pairs.batch(np.arange(64))
    sampled = Batch(batch.query, stage.sample(batch.query))
    values = stage.baseline(stage.generator.score(sampled).features)[:, :-1]
    assert values[sampled.reply.ids[:, :-1] > 0].mean().item() == pytest.approx(steps[-1]["reward"], abs=0.1)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("reward", ["completions", "prefixes"])
def test_the_negatives_are_the_beams_replies_and_samples_by_their_shares(tmp_path, reward, share):
    stage = make_stage(
        tmp_path, "adver-regs", "regs", {"regs.reward": reward, "regs.beam_share": share}
    ).stage
    batch = stage.pairs.batch(ROWS)
    query = stage.query_features(batch.query)

    def loss(replies, sign):
        total = 0
        for row, length in enumerate(replies.lengths.tolist()):
            ends = range(1, length + 1) if reward == "prefixes" else [length]
            for end in ends:
                features = stage.reply_features(Tokens(replies.ids[None, row], torch.tensor([end])))
                total -= (sign * stage.discriminator(query[None, row], features)).sigmoid().log() / len(ends)
        return total[0] / len(ROWS)

    torch.manual_seed(0)
    found = stage.discriminator_loss(batch, Totals.of([batch]))["loss"]
    torch.manual_seed(0)
    fake = (1 - share) * loss(stage.sample(batch.query), -1) + share * loss(stage.search(batch.query), -1)
    torch.testing.assert_close(found, loss(batch.reply, 1) + fake)


def test_the_policys_weight_scales_the_decoders_gradient_and_not_the_baselines(tmp_path):
    found = []
    for weight in (1.0, 30.0):
        stepper = make_stage(tmp_path, "adver-regs", "regs", {"regs.policy_weight": weight})
        stepper.add_gradients(stepper.stage.phases(0)[-2], ROWS)
        found.append(gradients(stepper.stage.networks))
    scaled = {name: value * (30 if name.startswith("generator.") else 1) for name, value in found[0].items()}
    assert_same_gradients(found[1], scaled)


@pytest.mark.parametrize("recipe", ["gan-ael", "adver-regs"])
@pytest.mark.parametrize(("accuracy", "said"), [(0.51, 2), (0.9, 0)])
def test_every_stage_whose_discriminator_ends_at_chance_says_so(
    tmp_path, monkeypatch, recipe, accuracy, said
):
    scores = {"discriminator_loss": 1.0, "discriminator_accuracy": accuracy}
    monkeypatch.setattr(Adversarial, "discriminator_scores", lambda self: scores)
    outcomes = Run.open(train_tiny(tmp_path, recipe, steps=1)).summary().outcomes
    assert sum("ended at chance, with an accuracy of 0.510" in outcome for outcome in outcomes) == said


def test_the_dialogue_step_begins_with_the_replies_frequencies_unless_it_fine_tunes(tmp_path):
    def bias(out, recipe, *flags, **settings):
        settings = {"mle.learning_rate": 1e-12, "mimic.learning_rate": 0.1} | settings
        run = train_tiny(tmp_path, recipe, *flags, settings=settings, steps=3, out=out)
        return Run.open(run).weights()["generator.projection.bias"]

    counts = make_stage(
        tmp_path, "mixed-two-step", "mle", {"training.by_heart": True}
    ).stage.pairs.reply_counts()
    expected = torch.tensor((counts + 0.1) / (counts + 0.1).sum()).log().float()
    torch.testing.assert_close(bias("reset", "mixed-two-step", **{"training.by_heart": True}), expected)
    kept = bias("kept", "mixed-two-step", **{"training.by_heart": True, "mle.reset_bias": False})
    assert (kept - expected).abs().max() > 0.1
    torch.testing.assert_close(bias("tuned", "mixed", "--from", tmp_path / "kept"), kept)


def test_a_regs_step_is_discriminator_steps_then_policy_then_teacher_forcing(tmp_path):
    stepper = make_stage(tmp_path, "adver-regs", "regs", {"regs.discriminator_steps": 5})
    stepper.step(0, 1.0)
    counts = {name: int(optimizer.state()["0.step"]) for name, optimizer in stepper.optimizers.items()}
    assert counts == {"discriminator": 5, "generator": 2, "baseline": 1}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("gan-ael", {}), ("gan-ael-paper", {}), ("adver-regs", {}), ("adver-regs", {"regs.reward": "prefixes"})],
)
def test_the_discriminator_learns_to_spot_an_untrained_generator(tmp_path, recipe, settings):
    stepper = make_stage(tmp_path, recipe, "discriminator", settings | {"discriminator.learning_rate": 0.02})
    for step in range(60):
        stepper.step(step, 1.0)
    assert stepper.stage.validate(60)["discriminator_accuracy"] > 0.85


def test_the_language_models_loss_can_go_on_beside_the_dialogues(tmp_path):
    stepper = make_stage(tmp_path, "mixed-lm", "mle", {"mle.lm_weight": 0.5})
    (on_text, on_dialogue), stage = stepper.stage.phases(0), stepper.stage
    batch = on_text.pairs.batch(ROWS[:4])
    total, count = stage.generator.language_model_loss(batch)
    torch.testing.assert_close(on_text.loss(batch, Totals.of([batch]))["loss"], 0.5 * total / count)
    assert (on_text.pairs, on_dialogue.pairs) == (stage.corpus.text, stage.corpus.train)
    stepper.step(0, 1.0)
    assert stepper.optimizers["model"].state()["0.step"] == 1


def test_dropped_query_words_leave_the_order_the_end_and_the_spellings(tmp_path):
    codec = make_stage(tmp_path, "mixed", "mle").stage.corpus.codec
    whole = codec.encode_queries(["do you like Zed, or do you like Zora?", "hi"] * 50)
    torch.manual_seed(0)
    cut = drop_words(whole, 0.3)
    assert 0.7 < cut.lengths.sum() / whole.lengths.sum() < 0.9
    for before, after, length in zip(whole.ids.tolist(), cut.ids.tolist(), cut.lengths.tolist(), strict=True):
        remaining = iter(before)
        assert all(word in remaining for word in after[:length])
        assert after[length - 1] == END
        assert not any(after[length:])
    assert torch.equal((cut.ids == UNK).nonzero().T, torch.stack([cut.spellings.rows, cut.spellings.columns]))


START = {"perplexity": 40.0, "dist_2": 0.1, "length": 10.0, "repetition": 0.01, "match": 0.07}


@pytest.mark.parametrize(
    ("name", "held", "lost"),
    [("perplexity", 45.9, 46.1), ("length", 9.1, 8.9), ("repetition", 0.029, 0.031), ("match", 0.061, 0.059)],
)
def test_the_guards_limits(name, held, lost):
    def breaches(value, noise, **settings):
        return guard.breaches(START | {name: value}, START, GuardConfig(**settings), noise)

    assert breaches(held, {}) == []
    for value in (float("nan"), lost):
        (breach,) = breaches(value, {})
        assert breach.score == name
    setting, _, advised = guard.advice([breach]).split("guard.")[1].split()[0].partition("=")
    assert breaches(lost, {}, **{setting: float(advised)}) == []
    if name != "perplexity":
        noise = {name: abs(held - lost)}
        assert breaches(lost, noise) == [] != breaches(lost, noise, margins=0)


def test_steering_follows_the_latest_measurement():
    steering = Steering(GuardConfig())
    steering.record(40.0, 10.0, first=True)
    found = []
    for perplexity, length in [(40.0, 10.0), (30.0, 14.0), (40 * 1.15**0.925, 9.5), (50.0, 3.0)]:
        steering.record(perplexity, length, first=False)
        found += [steering.pressure, steering.shortfall]
    assert found == pytest.approx([1, 0, 1, 0, 0.5, 0.5, 0, 1])


def test_steering_leaves_teacher_forcing_at_the_limit_and_puts_off_the_end_of_short_replies(tmp_path):
    stage = make_stage(tmp_path, "gan-ael", "ael", QUIET).stage
    batch = stage.pairs.batch(ROWS)
    totals, found = Totals.of([batch]), stage.search(batch.query)
    stage.steering.record(10.0, 100.0, first=True)
    assert stage.dullness(batch, totals) == 0
    stage.steering.record(20.0, 50.0, first=False)
    ends = stage.generator.score(Batch(batch.query, found)).log_probs[found.ids == END]
    torch.testing.assert_close(stage.dullness(batch, totals), ends.sum() / totals.reply_tokens)
    losses = stage.loss(batch, totals, train_discriminator=False)
    torch.testing.assert_close(losses["loss"], 14 * losses["nll"])


def scripted(patch, changes):
    """Make validation after step n give `START` with `changes[n - 1]`. Gives each step's decoder weights."""
    weights = {}

    def validate(self, step):
        weights[step] = self.generator.cell.weight_hh.detach().clone()
        return START | ([{}, *changes][step])

    patch.setattr(Ael, "validate", validate)
    return weights


def test_the_most_diverse_checkpoint_that_held_is_kept_and_collapse_stops_the_stage(
    tmp_path, monkeypatch, capsys
):
    changes = [
        {"dist_2": 0.2},
        {"dist_2": 0.3},
        {"dist_2": 0.9, "length": 5.0},
        {"dist_2": 0.25},
        {"dist_2": 0.04},
    ]
    weights = scripted(monkeypatch, changes)
    run = train_tiny(tmp_path, "gan-ael", steps=9, settings={"ael.validate_every": 1})
    assert torch.equal(Run.open(run).weights()["generator.cell.weight_hh"], weights[2])
    assert records(run, "ael")[-1]["step"] == 5
    output = capsys.readouterr()
    assert "collapsed; kept step 2" in output.out
    assert "length did not hold" in output.err


def test_when_nothing_beats_the_mle_model_it_is_kept_and_the_user_is_told(tmp_path, monkeypatch, capsys):
    scripted(monkeypatch, [{"dist_2": 0.09}, {"dist_2": 0.5, "perplexity": 50.0}])
    run = train_tiny(tmp_path, "gan-ael", steps=2, settings={"ael.validate_every": 1})
    said = capsys.readouterr().out
    assert "no checkpoint beat the MLE model" in said
    assert "failed on perplexity; --set guard.perplexity_ratio=1.25 would allow it" in said
    assert not changed(run, train_tiny(tmp_path, "seq2seq", steps=2, out="mle"))


def test_the_published_recipe_keeps_its_last_weights(tmp_path, monkeypatch):
    weights = scripted(monkeypatch, [{"dist_2": 0.5}, {"dist_2": 0.01}, {"dist_2": 0.02}])
    run = train_tiny(tmp_path, "gan-ael-paper", steps=3, settings={"ael.validate_every": 1})
    assert torch.equal(Run.open(run).weights()["generator.cell.weight_hh"], weights[3])


def test_the_rate_falls_over_the_last_share_of_the_steps(tmp_path, monkeypatch):
    shares, take = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self, n, share: shares.append(share) or take(self, n, share))
    train_tiny(tmp_path, steps=8, settings={"mle.decay": 0.5})
    assert shares == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(("settings", "steps"), [({}, 36), ({"min_steps": 50}, 50), ({"max_steps": 20}, 20)])
def test_a_stages_length(tmp_path, settings, steps):
    settings = {f"mle.{key}": value for key, value in ({"epochs": 3, "min_steps": 0} | settings).items()}
    assert make_stage(tmp_path, "seq2seq", "mle", settings).stage.planned_steps() == steps
