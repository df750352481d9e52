"""`make bench`: each feature against the fastest stock PyTorch that does the same work."""
