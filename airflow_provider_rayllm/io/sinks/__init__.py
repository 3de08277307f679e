"""The files that hold the answers. No other package knows a format's bytes."""

from airflow_provider_rayllm.io.sinks.contract import Sink
from airflow_provider_rayllm.io.sinks.jsonl import JsonLinesSink, OpenAISink
from airflow_provider_rayllm.io.sinks.parquet import ParquetSink

SINKS: dict[str, Sink] = {"parquet": ParquetSink(), "jsonl": JsonLinesSink(), "openai": OpenAISink()}
"""By ``output_format``."""
