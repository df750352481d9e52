"""Real language models' output layers, with the hidden states that they give for some text."""

from functools import cache

import pytest
import torch

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXT = """The ferry left the harbour at seven, an hour late, and by noon the fog had closed in again.
"Do you think we will get there before dark?" she asked. "Not a chance," said the mate, and went below.
def area(radius):
    return 3.14159 * radius ** 2
Monday, Tuesday, Wednesday, Thursday, Friday. The capital of the United States of America is Washington."""


@cache
def real_head(name):
    """In float32: hidden (N, H), weight (V, H), and the next tokens (N,)."""
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    ids, head, states = torch.tensor(tokenizer.encode(TEXT)), model.get_output_embeddings(), []
    head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
    with torch.no_grad():
        model(ids[None, :-1])
    return states[0], head.weight.detach(), ids[1:]
