"""OpenAI's batch lines and results."""
