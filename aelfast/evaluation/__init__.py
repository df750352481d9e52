"""Scores of replies, comparisons of runs and ratings by people."""
