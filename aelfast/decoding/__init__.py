"""Beam search, sampling, reranking and MMI, for every model."""

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.decoder import Decoder, decode
from aelfast.decoding.rules import Hypothesis

__all__ = ["DecodeConfig", "Decoder", "Hypothesis", "decode"]
