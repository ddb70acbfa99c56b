"""OpenAI's HTTP API over any sampler."""
