"""Layers of neurons: the base classes, then one family a file."""
