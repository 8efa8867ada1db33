"""Networks with weights of a few bits, and networks that compute in whole numbers alone."""
