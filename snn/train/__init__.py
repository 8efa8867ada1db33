"""The training loop, with its evaluation and its logs."""
