"""Bytes on a disk or in a bucket, behind one `Store`."""

STORES = {
    "": "airflow_provider_rayllm.io.storage.local:LocalStore",
    "s3": "airflow_provider_rayllm.io.storage.s3:S3Store",
    "gs": "airflow_provider_rayllm.io.storage.gcs:GCSStore",
    "abfss": "airflow_provider_rayllm.io.storage.azure:AzureStore",
}
"""The class for each scheme. It is imported on first use, and made from the job's `Access`."""
