"""Sparse autoencoders of the residual stream, as other tools save them."""
