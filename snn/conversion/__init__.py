"""A model as a graph of layers, and what is made of that: folded norms, and a spiking network from one of ReLUs."""
