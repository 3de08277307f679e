"""``python -m airflow_provider_rayllm.client.cli``, for where the ``rayllm`` script is not installed."""

import sys

from airflow_provider_rayllm.client.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
