"""A Postgres table, with pgvector for embeddings."""
