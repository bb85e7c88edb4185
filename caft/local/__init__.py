"""Running a transformers model in this process, with every token that answers share run only once."""
