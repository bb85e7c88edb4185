"""The engines, each of which gives a `Sampler`, a `Learner` or both. vLLM and verl are imported only if chosen."""
