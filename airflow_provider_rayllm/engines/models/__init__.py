"""Models and adapters: which one is meant, and how it reaches a node."""
