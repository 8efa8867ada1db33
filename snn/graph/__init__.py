"""A network as a graph of layers, and the calls that it makes. Conversion, export and counting read it."""
