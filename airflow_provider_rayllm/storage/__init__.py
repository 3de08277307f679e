"""Local and S3 access, and the file formats."""
