"""GRPO with LoRA, as the `local` engine runs it."""
