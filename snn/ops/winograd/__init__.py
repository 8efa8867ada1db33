"""3 x 3 convolutions on the CPU by Winograd's method."""
