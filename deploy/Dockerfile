# From the repository's root:
#   docker build -f deploy/Dockerfile -t weir .                    the gateway
#   docker build -f deploy/Dockerfile -t weir:full --target full . with the load tester's studies
ARG PYTHON=python:3.12-slim

FROM ${PYTHON} AS build-full
WORKDIR /src
COPY pyproject.toml README.md ./
COPY weir weir
COPY gateway gateway
COPY loadtest loadtest
RUN python -m venv --without-pip /opt/weir && pip --python /opt/weir/bin/python install --no-cache-dir .

# The gateway never imports the numeric libraries, which are over half of the environment.
FROM build-full AS build-gateway
RUN pip --python /opt/weir/bin/python uninstall --yes numpy scipy

FROM ${PYTHON} AS runtime
ENV PATH=/opt/weir/bin:$PATH
USER 65532:65532
WORKDIR /tmp
EXPOSE 8080
ENTRYPOINT ["weir"]
CMD ["--help"]

FROM runtime AS full
COPY --from=build-full /opt/weir /opt/weir

FROM runtime AS gateway
COPY --from=build-gateway /opt/weir /opt/weir
