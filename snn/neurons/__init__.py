"""Layers of neurons: the base classes, and the families."""
