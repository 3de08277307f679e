"""One module for each system that is measured. Each has ``measure(leg) -> Measurement``."""
