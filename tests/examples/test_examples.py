import copy
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from aelfast import kernels

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
DISTILGPT2 = "distilbert/distilgpt2"


def load(path):
    return runpy.run_path(str(EXAMPLES / path))


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def distilgpt2(transformers):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(DISTILGPT2, "config.json")
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")
    return DISTILGPT2


def test_the_patched_seq2seq_continues_the_plain_ones_checkpoint(tmp_path, capsys):
    shutil.copy(EXAMPLES / "seq2seq.py", tmp_path)
    subprocess.run(["git", "apply", EXAMPLES / "seq2seq.patch"], cwd=tmp_path, check=True)
    plain, patched = load("seq2seq.py"), load(tmp_path / "seq2seq.py")
    assert "aelfast" in patched and "aelfast" not in plain

    def train(script, checkpoint):
        script["main"]([str(tmp_path / checkpoint), "--words", "300", "--steps", "3"])
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    first = train(plain, "kept.pt")
    shutil.copy(tmp_path / "kept.pt", tmp_path / "moved.pt")
    second = train(plain, "kept.pt")
    assert second[0] < first[-1]
    assert train(patched, "moved.pt") == pytest.approx(second, abs=2e-4)
    assert train(plain, "moved.pt") == pytest.approx(train(plain, "kept.pt"), abs=2e-4)


def test_the_readme_shows_the_real_patch():
    assert (EXAMPLES / "seq2seq.patch").read_text() in (EXAMPLES / "README.md").read_text()


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_lightning_model_learns(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    trainer = load("lightning_model.py")["main"](words=500)
    assert trainer.callback_metrics["loss"] < 1  # It starts at log 500 = 6.2.


@pytest.fixture(params=["GPT2", "Llama"])
def tiny_model(request, transformers):
    torch.manual_seed(0)
    config = getattr(transformers, f"{request.param}Config")(
        vocab_size=203, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
        bos_token_id=0, eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


def test_the_fused_loss_trains_a_hugging_face_model_as_its_own_does(tiny_model, transformers, tmp_path):
    stock, fused = tiny_model, copy.deepcopy(tiny_model)
    load("huggingface_loss.py")["use_fused_loss"](fused)
    ids = torch.randint(203, (8, 9))
    labels = ids.masked_fill(torch.arange(9) > torch.arange(1, 9)[:, None], -100)
    torch.testing.assert_close(fused(ids, labels=labels).loss, stock(ids, labels=labels).loss)
    assert fused(ids, labels=labels).logits is None

    before = stock(ids).logits
    settings = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2, optim="sgd",
        learning_rate=0.5, max_grad_norm=0, save_strategy="no", remove_unused_columns=False, use_cpu=True,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": wanted} for row, wanted in zip(ids, labels, strict=True)]
    for model in (stock, fused):
        transformers.Trainer(model, settings, train_dataset=rows).train()
    assert not torch.allclose(stock(ids).logits, before, atol=0.01)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    torch.testing.assert_close(fused(ids).logits, stock(ids).logits)


@pytest.mark.filterwarnings("ignore:.pin_memory")
def test_the_tuned_model_loads_without_aelfast(distilgpt2, transformers, tmp_path):
    config = transformers.AutoConfig.from_pretrained(distilgpt2, n_layer=1, n_embd=24)
    start = transformers.AutoModelForCausalLM.from_config(config)
    start.save_pretrained(tmp_path / "start")
    transformers.AutoTokenizer.from_pretrained(distilgpt2).save_pretrained(tmp_path / "start")
    (tmp_path / "text.txt").write_text("Hello there.\n\nHow are you today?\n")
    arguments = [tmp_path / "text.txt", tmp_path / "tuned", "--model", tmp_path / "start", "--steps", 3]
    load("huggingface_loss.py")["main"](list(map(str, arguments)))

    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    ids = tokenizer("Hello there.", return_tensors="pt").input_ids
    assert tuned(ids, labels=ids).loss < start.eval()(ids, labels=ids).loss


def test_a_soft_prompt_steers_a_frozen_model_through_packed_tables(transformers, tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(6000)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=6000, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1, bos_token_id=0, eos_token_id=0
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    load("soft_tokens.py")["main"](
        ["--model", str(tmp_path), "--text", "w1", "--target", "w77", "--gap", "1"]
    )
    printed = capsys.readouterr().out
    assert re.findall(r"(before|after): .* w77'", printed) == ["after"]
    packs = kernels.uses_int8(torch.device("cpu"), torch.float32)
    assert ("int8=0, fallback=0" not in printed) == packs


def test_the_gumbel_gan_trains_both_sides_on_drawn_words(tmp_path, capsys):
    example = load("gumbel_gan.py")
    names = "ann", "bob", "cy", "di"
    (tmp_path / "text.txt").write_text("".join(f"{a} saw {b}\n" for a in names for b in names) * 8)

    def train(steps):
        options = ["--mle-steps", "40", "--gan-steps", str(steps), "--width", "32"]
        return example["main"]([str(tmp_path / "text.txt"), *options])

    before, after = train(0), train(3)
    said = re.findall(r"^  (.*)$", capsys.readouterr().out, re.MULTILINE)
    assert len(set(said)) > 3
    assert sum(bool(re.fullmatch(r"\w+ saw \w+", line)) for line in said) > len(said) / 2
    assert not torch.equal(after.cell.weight_hh, before.cell.weight_hh)
    assert torch.equal(after.projection.weight, before.projection.weight)
