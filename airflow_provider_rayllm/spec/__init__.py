"""What a job is asked to do. Pydantic only: this loads wherever a DAG is parsed."""
