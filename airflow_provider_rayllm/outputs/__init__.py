"""The files that hold the answers."""

from airflow_provider_rayllm.outputs.formats import EXTENSIONS, decode_answers, encode_output

__all__ = ["EXTENSIONS", "decode_answers", "encode_output"]
