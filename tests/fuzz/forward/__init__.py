"""Random kernels, whose results under forward="always" must be stock Taichi's, bit for bit."""
