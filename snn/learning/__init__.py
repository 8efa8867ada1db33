"""Learning rules: from a batch to gradients. One rule a file."""
