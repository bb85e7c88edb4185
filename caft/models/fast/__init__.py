"""The forward pass that the local engine and the fits share, in which a prefix common to answers runs only once."""
