"""Runs a step's ``proxy``, between the router's readiness for the step and the model's pass."""
