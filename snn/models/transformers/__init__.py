"""Spiking transformers. Their tokens are the pixels of a feature map, so no weight depends on the image's size."""
