"""Real language models' output layers, with the hidden states that they give for some text."""

from functools import cache

import pytest
import torch

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
MASKED_MODEL = "FacebookAI/xlm-roberta-base"
TEXT = """The ferry left the harbour at seven, an hour late, and by noon the fog had closed in again.
"Do you think we will get there before dark?" she asked. "Not a chance," said the mate, and went below.
def area(radius):
    return 3.14159 * radius ** 2
Monday, Tuesday, Wednesday, Thursday, Friday. The capital of the United States of America is Washington."""


@cache
def head_and_states(name):
    """In float32: the output layer, its inputs (N, H), and the tokens (N,) that they are to predict."""
    transformers = pytest.importorskip("transformers")
    kind = transformers.AutoModelForMaskedLM if name == MASKED_MODEL else transformers.AutoModelForCausalLM
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = kind.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    ids, head, states = torch.tensor(tokenizer.encode(TEXT)), model.get_output_embeddings(), []
    hook = head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    if name == MASKED_MODEL:  # Five copies of the text, each with every fifth token masked.
        places = torch.arange(1, len(ids) - 1)
        masked = ids.repeat(5, 1).index_put_((places % 5, places), torch.tensor(tokenizer.mask_token_id))
        model(masked)
        found = states[0][places % 5, places], ids[places]
    else:
        model(ids[None, :-1])
        found = states[0][0], ids[1:]
    hook.remove()
    return head, *found


def real_head(name):
    """Of one of MODELS, which have no bias: hidden (N, H), weight (V, H), and the next tokens (N,)."""
    head, hidden, target = head_and_states(name)
    return hidden, head.weight.detach(), target
