"""The pipeline round one engine."""
