"""All that relies on vLLM's private parts. A vLLM newer than `install.NEWEST` runs without any of it."""
