"""Sparse autoencoders of the residual stream, as other tools save them. Each format has a module of its own."""
