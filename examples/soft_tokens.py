"""Let distilgpt2 continue a prompt in soft tokens: each step feeds back the expected embedding.

No word is ever chosen, so the continuation is differentiable with respect to the prompt.
"""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor

import aelfast


def plain_formula(hidden: Tensor, weight: Tensor, embedding: Tensor, *, temperature: float) -> Tensor:
    return torch.softmax(hidden @ weight.T / temperature, dim=-1) @ embedding


def continue_softly(
    model: transformers.PreTrainedModel,
    prompt: Tensor,
    steps: int,
    temperature: float = 0.5,
    feed_back: Callable[..., Tensor] = aelfast.approximate_embedding,
) -> Tensor:
    """The soft tokens (B, steps, D) that follow the embedded `prompt` (B, S, D)."""
    weight, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    tokens = prompt
    for _ in range(steps):
        hidden = model.base_model(inputs_embeds=tokens, use_cache=False).last_hidden_state[:, -1:]
        tokens = torch.cat([tokens, feed_back(hidden, weight, embedding, temperature=temperature)], dim=1)
    return tokens[:, -steps:]


def main(name: str = "distilbert/distilgpt2", text: str = "The capital of France is") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval().requires_grad_(False)
    embedding = model.get_input_embeddings()
    prompt = embedding(tokenizer(text, return_tensors="pt").input_ids).requires_grad_()

    fused = continue_softly(model, prompt, steps=5)
    plain = continue_softly(model, prompt, steps=5, feed_back=plain_formula)
    nearest = torch.cdist(fused[0], embedding.weight).argmin(dim=1)
    print(f"nearest words: {text}{tokenizer.decode(nearest)}")

    upstream = torch.randn_like(plain)
    gradients = [torch.autograd.grad(tokens, prompt, upstream)[0] for tokens in (fused, plain)]
    for label, (ours, theirs) in {"soft tokens": (fused, plain), "prompt's gradient": gradients}.items():
        print(f"relative difference in the {label}: {(ours - theirs).norm() / theirs.norm():.1e}")


if __name__ == "__main__":
    main()
