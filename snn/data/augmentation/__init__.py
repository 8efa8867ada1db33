"""Augmentation: ``augment.py`` chooses and draws, and the other files transform."""
