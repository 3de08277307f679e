"""What runs on the cluster: the driver, the scheduler and the workers."""
