"""The NVIDIA back end: `sweeps` needs Triton, and `recurrences` the CUDA module too."""
