"""Learning rules: from a batch to gradients."""
