"""Rows in. A source lists partitions and splits, and reads a split."""

SOURCES = {
    "files": "airflow_provider_rayllm.io.sources.files.source:FileSource",
    "documents": "airflow_provider_rayllm.io.sources.documents.source:DocumentSource",
    "table": "airflow_provider_rayllm.io.tables.reading.source:TableSource",
}
"""The `Source` for each name. Plans store the name, so it can never change."""
