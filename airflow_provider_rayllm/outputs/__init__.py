"""The files that hold the answers. No other package knows a format's bytes."""

from airflow_provider_rayllm.outputs.contract import Sink
from airflow_provider_rayllm.outputs.jsonl import JsonLinesSink, OpenAISink
from airflow_provider_rayllm.outputs.parquet import ParquetSink

SINKS: dict[str, Sink] = {"parquet": ParquetSink(), "jsonl": JsonLinesSink(), "openai": OpenAISink()}
"""By ``output_format``."""
