"""The shipped neurons other than ``LIF``, one family a file."""
