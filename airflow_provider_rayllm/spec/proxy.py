"""``proxy``: a classifier on embeddings that answers some of a ``classify`` step's rows."""

from pydantic import Field

from airflow_provider_rayllm.spec.base import Answers, PathText, Settings


class ProxyConfig(Settings):
    """A classifier that is trained during the job, and answers the rows that it is sure of."""

    model: Answers[PathText] = Field(min_length=1)
    """The embedding model, such as ``sentence-transformers/all-MiniLM-L6-v2``."""
    agreement: Answers[float] = Field(0.95, ge=0.5, le=0.999)
    """With 95% confidence, at least this share of the output's labels are the job's model's own."""
