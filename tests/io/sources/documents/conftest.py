import pytest

from airflow_provider_rayllm.io.sources.documents.parsing import pool
from airflow_provider_rayllm.planner.documents import bundling
from tests.support.document_job import DocumentJob


@pytest.fixture
def job(tmp_path, monkeypatch):
    job, parse = DocumentJob(tmp_path), pool.ParserPool.parse

    def noted(self, path, data):
        job.parsed.append(path.rpartition("/")[2])
        return parse(self, path, data)

    monkeypatch.setattr(pool.ParserPool, "parse", noted)
    monkeypatch.setattr(bundling, "usable_cores", lambda: 1)
    return job
