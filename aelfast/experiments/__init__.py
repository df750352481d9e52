"""The papers' experiments, from training to tables."""
