"""The searches in fixed shapes, so that a GPU replays each step as a CUDA graph and is seldom waited for."""
