"""The run folder and its config: all that is needed to use a trained model, without the trainer."""

from aelfast.runs.config import Config
from aelfast.runs.folder import FORMAT_VERSION, Run, Summary

__all__ = ["FORMAT_VERSION", "Config", "Run", "Summary"]
