# Airflow with this provider, and with no Ray, torch or CUDA.
ARG BASE
FROM ${BASE}

COPY --chown=airflow:root . /tmp/provider
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "/tmp/provider[airflow]"
