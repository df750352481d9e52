"""The registered autograd ops, one a file."""
