"""The networks of both papers and of their baselines."""

from aelfast.models.config import ModelConfig
from aelfast.models.generator import Generator
from aelfast.models.networks import Networks, build

__all__ = ["Generator", "ModelConfig", "Networks", "build"]
