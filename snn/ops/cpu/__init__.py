"""The Numba back end."""
