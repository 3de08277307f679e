"""What differs between two runs: their answers, accuracy, tokens, cost and settings."""
