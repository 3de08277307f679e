"""The process of one leg: run this module with ``LEG_FILE OUTCOME_FILE``."""

import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from pydantic import TypeAdapter

from airflow_provider_rayllm.client.bench.legs import SYSTEMS, Leg, Measurement
from airflow_provider_rayllm.errors import describe
from airflow_provider_rayllm.io.storage.router import Storage

Outcome: TypeAdapter[Measurement | str] = TypeAdapter(Measurement | str)


def main(leg_file: str, outcome_file: str) -> NoReturn:
    leg = Leg.model_validate_json(Path(leg_file).read_bytes())
    outcome: Measurement | str
    try:
        outcome = import_module(f"{__package__}.systems.{SYSTEMS[leg.system]}").measure(leg)
    except Exception as error:
        traceback.print_exc()
        outcome = describe(error)
    Storage().write(outcome_file, Outcome.dump_json(outcome))
    os._exit(0)  # the exit handlers of Ray and vLLM can hang, and the keeper ends what is left


if __name__ == "__main__":
    main(*sys.argv[1:])
