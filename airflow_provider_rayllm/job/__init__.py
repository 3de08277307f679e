"""What runs on the cluster. Ray, vLLM and torch are imported nowhere else."""
