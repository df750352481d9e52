"""One loop, a small class per stage, and recipes that string the stages together."""
