"""The sentence encoder that judges relevance. Nothing trains on it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from aelfast.errors import UserError
from aelfast.text.extras import require


@lru_cache(maxsize=1)
def load_encoder(name: str) -> Any:
    """The model of that `name` on the hub, or in that folder. Code that comes with it is never run."""
    library = require("sentence_transformers", "encoder", "--encoder")
    try:
        return library.SentenceTransformer(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the encoder {name}: {str(error).strip().splitlines()[0]}") from None


def embed(name: str, systems: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """Vectors (N, D) for each list of texts; zero for a blank text. Each distinct text is encoded once."""
    texts = list(dict.fromkeys(text for texts in systems for text in texts))
    rows = {text: row for row, text in enumerate(texts)}
    vectors = load_encoder(name).encode(texts, show_progress_bar=False)
    vectors[[not text.strip() for text in texts]] = 0
    return [vectors[[rows[text] for text in texts]] for texts in systems]
