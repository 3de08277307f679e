"""Wait for one partition while the job goes on."""

from airflow_provider_rayllm.sensors.partition import PartitionCheckpointSensor

__all__ = ["PartitionCheckpointSensor"]
