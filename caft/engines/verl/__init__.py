"""Training on stock verl: its FSDP workers and its vLLM replicas on Ray, driven by caft's own GRPO step."""
