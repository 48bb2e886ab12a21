FROM python:3.11-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 belfry

COPY . /usr/src/belfry
RUN pip install --no-cache-dir --constraint /usr/src/belfry/ops/constraints.txt '/usr/src/belfry[all]'

ENV PYTHONUNBUFFERED=1
USER belfry
# Modules in this folder can be named in SCHEDULER_IMPORTS.
WORKDIR /app

CMD ["belfry", "help"]
