# Two images: `serving`, the default, and `trainer`, which adds Spark. See docs/guides/containers.md.

# Debian, with Python 3.15 or later.
ARG BASE=docker.io/library/python:3.15-slim-bookworm


FROM ${BASE} AS runtime
RUN groupadd --gid 10001 bayesctr \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-log-init bayesctr \
    && install --directory --owner 10001 --group 10001 /data
# OpenBLAS would start one thread for each host core, although the Numba kernels do not use it.
ENV PATH=/opt/start:/opt/bayesctr/bin:${PATH} \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/kernels \
    OPENBLAS_NUM_THREADS=1 \
    PYTHONUNBUFFERED=1
WORKDIR /tmp
ENTRYPOINT ["bayesctr"]
CMD ["--help"]


# The dependencies are in separate layers, which stay cached when the code changes.
FROM runtime AS libraries
WORKDIR /source
COPY pyproject.toml constraints.txt ./
ENV PATH=${PATH}:/installer/bin \
    VIRTUAL_ENV=/opt/bayesctr \
    UV_CONSTRAINT=/source/constraints.txt \
    UV_EXCLUDE=/source/excluded.txt \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1
# py-rattler only installs the embedded Redis, which the images do not use.
RUN python3 -m venv /installer \
    && /installer/bin/pip install --no-cache-dir --constraint constraints.txt uv \
    && python3 -m venv --without-pip /opt/bayesctr \
    && echo py-rattler > excluded.txt \
    && uv pip install --requirements pyproject.toml


FROM libraries AS spark-libraries
RUN uv pip install --requirements pyproject.toml --extra spark \
    && ln -s /opt/bayesctr/lib/python*/site-packages/pyspark /opt/pyspark


# Collect the bayesctr packages and their compiled kernels under /staged.
FROM libraries AS project
COPY . .
RUN uv pip install --no-deps --prefix /staged/bayesctr . \
    && install -D docker/bayesctr /staged/start/bayesctr \
    && cp -a /staged/. /opt \
    && sh docker/compile-kernels \
    && cp -R "$NUMBA_CACHE_DIR" /staged/kernels


FROM runtime AS trainer
# Java fails to install without the man page directory, which slim base images omit.
RUN mkdir -p /usr/share/man/man1 \
    && apt-get update \
    && apt-get install --yes --no-install-recommends default-jre-headless \
    && rm -rf /var/lib/apt/lists/* /tmp/hsperfdata_*
ENV JAVA_HOME=/usr/lib/jvm/default-java \
    SPARK_HOME=/opt/pyspark \
    PYSPARK_PYTHON=/opt/bayesctr/bin/python
COPY --from=spark-libraries /opt /opt
COPY --from=project /staged /opt
COPY --chmod=755 docker/spark-executor /opt/start/
USER 10001:10001


FROM runtime AS serving
COPY --from=libraries /opt /opt
COPY --from=project /staged /opt
USER 10001:10001
EXPOSE 8000
