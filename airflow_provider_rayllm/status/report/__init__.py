"""The page that shows a run, drawn from its checkpoints alone."""
