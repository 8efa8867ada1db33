name: binary_cross_entropy
