"""Fine-tune a Hugging Face language model on a text file without ever forming its logits.

It suits any model whose logits are its output layer applied to its last hidden state, such as GPT-2 or
Llama. Models that scale or cap their logits afterwards, such as Gemma 2, would get another loss.
On several GPUs, start it with torchrun: DataParallel cannot copy a model whose `forward` was replaced.
"""

import argparse
from pathlib import Path

import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

import aelfast


def use_fused_loss(model: transformers.PreTrainedModel) -> None:
    """Make `model(..., labels=...)` return its usual loss, and no logits. Other calls are as before."""
    stock_forward, head = model.forward, model.get_output_embeddings()

    def forward(
        input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | None = None,
        **inputs: object,
    ) -> CausalLMOutput:
        if labels is None:
            return stock_forward(input_ids, **inputs)
        hidden = model.base_model(input_ids, **inputs)[0].flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        loss = aelfast.linear_cross_entropy(
            hidden, head.weight, targets, linear_bias=head.bias, reduction="sum"
        )
        # Trainer passes the count over all accumulated batches.
        count = (targets != -100).sum() if num_items_in_batch is None else num_items_in_batch
        return CausalLMOutput(loss=loss / count)

    model.forward = forward


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model with aelfast's loss.")
    parser.add_argument("text", type=Path, help="one training text a line")
    parser.add_argument("out", help="the folder for the tuned model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    lines = filter(str.strip, args.text.read_text(encoding="utf-8-sig").splitlines())
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    use_fused_loss(model)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            args.out, max_steps=args.steps, logging_steps=1, remove_unused_columns=False, save_strategy="no"
        ),
        train_dataset=[tokenizer(line, truncation=True, max_length=128) for line in lines],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
