"""The removal: its spec, its formula and position rule, its receipts, and the hook that puts it on a model."""
