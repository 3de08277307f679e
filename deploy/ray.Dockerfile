# A Ray node on one of vLLM's own images. It needs nothing of this project: each job brings its code.
ARG BASE
FROM ${BASE}

RUN uv pip install --python "$(command -v python3)" --break-system-packages --compile-bytecode --no-cache \
    "ray[default,data]==2.61.0" "av==18.1.1" "boto3==1.45.8" "obstore==0.12.1" "psycopg[binary]==3.3.11" \
    "pypdfium2==5.16.1" "selectolax==1.0.2"

# The base image would start vLLM's server.
ENTRYPOINT []
