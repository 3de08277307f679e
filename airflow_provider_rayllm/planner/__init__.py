"""What a run must do, given the input and what is stored."""
