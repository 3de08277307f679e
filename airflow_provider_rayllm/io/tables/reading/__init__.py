"""Delta and Iceberg tables as a source."""
