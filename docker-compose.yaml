# Airflow, Ray and S3 on one machine. Run `make .env` first, and see docs/deployment.md.
name: rayllm

x-airflow-environment: &airflow-environment
  AIRFLOW_HOME: /opt/airflow
  AIRFLOW__API__BASE_URL: http://127.0.0.1:8080
  AIRFLOW__API__SECRET_KEY: ${AIRFLOW_API_SECRET:?Run make .env}
  AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_JWT_SECRET:?Run make .env}
  AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "false"
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow-api-server:8080/execution/
  AIRFLOW__CORE__EXECUTOR: LocalExecutor
  AIRFLOW__CORE__FERNET_KEY: ${AIRFLOW_FERNET_KEY:?Run make .env}
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__CORE__PARALLELISM: "8"
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /opt/airflow/passwords.json
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
  AIRFLOW__CORE__TEST_CONNECTION: Enabled
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:${POSTGRES_PASSWORD:?Run make .env}@postgres:5432/airflow
  AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT: "60"
  AIRFLOW_CONN_RAY: >-
    {"conn_type": "rayllm", "host": "http://ray-head:8265", "password": "${RAY_AUTH_TOKEN:?Run make .env}",
    "extra": {"python": "python3", "public_url": "http://127.0.0.1:8265"}}
  AIRFLOW_CONN_RAY_GPU: >-
    {"conn_type": "rayllm", "host": "http://ray-gpu:8265", "password": "${RAY_AUTH_TOKEN}",
    "extra": {"python": "python3", "public_url": "http://127.0.0.1:8266"}}
  AIRFLOW_CONN_S3: >-
    {"conn_type": "aws", "login": "rayllm", "password": "${S3_SECRET_KEY:?Run make .env}",
    "extra": {"endpoint_url": "http://seaweedfs:8333", "region_name": "us-east-1"}}
  AWS_EC2_METADATA_DISABLED: "true"
  RAYLLM_AWS_CONN_ID: s3
  RAYLLM_DAILY_SCHEDULE: "" # the sample tickets cover three fixed days
  RAYLLM_RAY_CONN_ID: ${RAYLLM_RAY_CONN_ID:-ray}
  RAYLLM_REPLIES: s3://support/replies
  RAYLLM_TICKETS: s3://support/tickets

x-airflow: &airflow
  build:
    context: .
    dockerfile: deploy/airflow.Dockerfile
    args:
      BASE: apache/airflow:3.3.2-python3.12
  environment: *airflow-environment
  volumes:
    - airflow-logs:/opt/airflow/logs
    # Not rayllm_demo.py, which needs Ray and vLLM beside Airflow.
    - ./dags/rayllm_backfill.py:/opt/airflow/dags/rayllm_backfill.py:ro
    - ./dags/rayllm_daily.py:/opt/airflow/dags/rayllm_daily.py:ro
    - ./dags/rayllm_retry.py:/opt/airflow/dags/rayllm_retry.py:ro
    - ./dags/support_tickets.py:/opt/airflow/dags/support_tickets.py:ro
  depends_on:
    airflow-migrate: { condition: service_completed_successfully }
  restart: unless-stopped

x-ray: &ray
  build:
    context: deploy
    dockerfile: ray.Dockerfile
    args:
      BASE: vllm/vllm-openai-cpu:v0.36.0
  environment:
    AWS_ACCESS_KEY_ID: rayllm
    AWS_EC2_METADATA_DISABLED: "true"
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY}
    HF_HOME: /models
    HOME: /root
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN}
    RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT: "120"
    RAY_USAGE_STATS_ENABLED: "0"
    RAY_worker_niceness: "0"
    VLLM_NO_USAGE_STATS: "1"
  configs:
    - { source: ray-provider, target: /root/ray_bootstrap_config.yaml }
  volumes:
    - models:/models
  init: true
  shm_size: 4gb
  restart: unless-stopped

x-health: &health
  interval: 15s
  timeout: 30s
  retries: 5
  start_period: 180s

services:
  postgres:
    image: postgres:18.6
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
      POSTGRES_DB: airflow
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=airflow]
    restart: unless-stopped

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    command: >-
      server -dir=/data -ip=127.0.0.1 -master.volumeSizeLimitMB=1024 -volume.max=100
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: rayllm
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY}
    volumes:
      - seaweedfs:/data
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    restart: unless-stopped

  sample-data:
    <<: *airflow
    entrypoint: [python]
    command: [/opt/sample/upload_folder.py, /opt/sample/tickets, "s3://support/tickets"]
    environment:
      AWS_ACCESS_KEY_ID: rayllm
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY}
      AWS_DEFAULT_REGION: us-east-1
      AWS_EC2_METADATA_DISABLED: "true"
      AWS_ENDPOINT_URL: http://seaweedfs:8333
    volumes:
      - ./deploy/upload_folder.py:/opt/sample/upload_folder.py:ro
      - ./dags/data/tickets:/opt/sample/tickets:ro
    depends_on:
      seaweedfs: { condition: service_healthy }
    restart: "no"

  airflow-migrate:
    <<: *airflow
    command: airflow db migrate
    depends_on:
      postgres: { condition: service_healthy }
    restart: "no"

  airflow-api-server:
    <<: *airflow
    command:
      - bash
      - -c
      - >-
        printf '{"admin": "%s"}' "$$ADMIN_PASSWORD" > /opt/airflow/passwords.json &&
        exec airflow api-server --host 0.0.0.0 --port 8080 --workers 1
    environment:
      <<: *airflow-environment
      ADMIN_PASSWORD: ${AIRFLOW_ADMIN_PASSWORD:?Run make .env}
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/api/v2/version"]

  airflow-scheduler:
    <<: *airflow
    command: airflow scheduler --skip-serve-logs
    depends_on:
      airflow-api-server: { condition: service_healthy }
      sample-data: { condition: service_completed_successfully }
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --local, --job-type=SchedulerJob]

  airflow-dag-processor:
    <<: *airflow
    command: airflow dag-processor
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --local, --job-type=DagProcessorJob]

  airflow-triggerer:
    <<: *airflow
    command: airflow triggerer --skip-serve-logs
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --local, --job-type=TriggererJob]

  ray-head:
    <<: *ray
    # With no CPUs to give, the head runs the driver and no engine.
    command: ray start --block --head --num-cpus=0 --port=6379 --dashboard-host=0.0.0.0 --dashboard-port=8265
    ports: ["127.0.0.1:8265:8265"]
    healthcheck: &ray-head-health
      <<: *health
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8265/api/gcs_healthz"]

  ray-worker:
    <<: *ray
    command: ray start --block --address=ray-head:6379 --dashboard-agent-listen-port=52365
    depends_on:
      ray-head: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:52365/api/local_raylet_healthz"]

  # A cluster of its own, since the nodes of one cluster must have the same build of vLLM.
  ray-gpu:
    <<: *ray
    profiles: [gpu]
    build:
      context: deploy
      dockerfile: ray.Dockerfile
      args:
        BASE: vllm/vllm-openai:v0.36.0
    command: ray start --block --head --dashboard-host=0.0.0.0 --dashboard-port=8265
    ports: ["127.0.0.1:8266:8265"]
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    healthcheck: *ray-head-health

configs:
  # Without this file, Ray's dashboard asks the cloud metadata addresses where it runs.
  ray-provider:
    content: |
      provider:
        type: local

volumes:
  airflow-logs:
  models:
  postgres:
  seaweedfs:
