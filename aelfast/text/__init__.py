"""From users' files to batches of ids, and from ids back to text."""
