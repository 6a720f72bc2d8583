# From the top of the repository: docker build -f deploy/Dockerfile -t dmc-dask .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY dmc_dask dmc_dask
RUN python -m venv /opt/dmc && /opt/dmc/bin/pip install --no-cache-dir ".[dp,s3]"

FROM python:3.12-slim
COPY --from=build /opt/dmc /opt/dmc
# Any user may write to /work, so that a container can run as the owner of its key.
RUN useradd --uid 1000 --home-dir /work dmc && install -d -m 1777 /work
ENV PATH=/opt/dmc/bin:$PATH \
    HOME=/work \
    NUMBA_CACHE_DIR=/work/.numba \
    DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL=60s
USER 1000:1000
WORKDIR /work
CMD ["dmc", "--help"]
