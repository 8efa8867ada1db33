"""What the commands do, as functions. One a file."""
