"""The whole `aelfast train seq2seq` command, against the full softmax and an adaptive softmax."""
