"""What submits and follows a job: the cluster client, the command and the benchmark."""
