"""Optimise a soft prompt until a frozen language model's own continuation reaches a given word.

Choosing a word has no gradient, so the model continues in soft tokens: each step feeds back the expected
embedding. The output layer and the embeddings never change, so they are packed once.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor

import aelfast


def read_on(
    model: transformers.PreTrainedModel, tokens: Tensor, steps: int, feed_back: Callable[[Tensor], Tensor]
) -> Tensor:
    """The hidden states (steps, H) from the last of the embedded `tokens` (S, D) on.

    `feed_back` makes the next token (1, D) of a state (1, H).
    """
    states = []
    for _ in range(steps):
        tokens = torch.cat([tokens, feed_back(states[-1])]) if states else tokens
        states.append(model.base_model(inputs_embeds=tokens[None], use_cache=False).last_hidden_state[:, -1])
    return torch.cat(states)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Steer a frozen language model by a soft prompt.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", default="Last summer we went")
    parser.add_argument("--target", default=" Paris", help="its first token is to follow the text")
    parser.add_argument("--gap", type=int, default=3, help="the model's own tokens before the target")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.eval().requires_grad_(False)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    tables = aelfast.PackedTables(head.weight, head.bias, embedding.weight, tolerance=0.01)
    text, target = (
        torch.tensor(tokenizer.encode(part, add_special_tokens=False)) for part in (args.text, args.target)
    )

    def states(feed_back: Callable[[Tensor], Tensor]) -> Tensor:
        return read_on(model, torch.cat([prompt, embedding(text)]), args.gap + 1, feed_back)

    @torch.no_grad()
    def greedy() -> str:
        chosen = states(lambda hidden: embedding(tables.topk(hidden, 1)[1][:, 0]))
        return tokenizer.decode([*text, *tables.topk(chosen, 1)[1][:, 0]])

    torch.manual_seed(0)
    prompt = embedding(torch.randint(embedding.num_embeddings, (4,))).requires_grad_()
    optimizer = torch.optim.Adam([prompt], lr=0.02)
    print(f"before: {greedy()!r}")
    for step in range(args.steps):
        # As the temperature falls, soft tokens become the words that greedy decoding picks.
        soft = partial(tables.approximate_embedding, temperature=0.1 ** (step / args.steps))
        loss = tables.cross_entropy(states(soft)[-1:], target[:1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step}: loss {loss.item():.3f}")
    print(f"after: {greedy()!r}")
    print(f"rows of soft tokens by path: {tables.stats['approximate_embedding']}")


if __name__ == "__main__":
    main()
