# From the project's root: docker build -f deploy/Dockerfile -t REGISTRY/eval-pipeline:TAG .
FROM python:3.14-slim AS build
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY requirements.txt .
# Every pin has a wheel, so this stage needs no compiler.
RUN pip install --only-binary :all: -r requirements.txt
COPY pyproject.toml README.md ./
COPY eval_pipeline eval_pipeline
RUN pip install --no-deps .

FROM python:3.14-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --uid 10001 --home-dir /tmp --no-create-home evaluator
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /opt
# No entry point: Dagster gives a run's Job its whole command as arguments.
CMD ["eval-pipeline", "--help"]
