"""From a user's formula to the source of a kernel."""
