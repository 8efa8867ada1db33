"""A network as plain C99. ``files.py`` puts the two files together, and ``native.py`` runs them."""
