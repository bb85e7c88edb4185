"""Loading models, tokenizers and adapters, and running them."""
