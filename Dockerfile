# Any Debian image with Python 3.11 to 3.13 will do as the base.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
WORKDIR /src
# The lock holds the `postgres` and `assistant` extras too. pip compiles the bytecode.
COPY requirements.txt ./
RUN python -m venv /opt/buzz-gateway \
    && /opt/buzz-gateway/bin/pip install --no-cache-dir --require-hashes -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY gateway gateway
RUN /opt/buzz-gateway/bin/pip install --no-cache-dir --no-deps .

FROM ${BASE}
# Debian withdraws a version when it ships a fix, so a pin would only break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates git tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 gateway \
    && useradd --no-log-init --uid 10001 --gid gateway --home-dir /data/home --shell /bin/bash gateway \
    && groupadd --gid 10002 worker \
    && useradd --no-log-init --uid 10002 --gid worker --home-dir /data/worker-home --shell /bin/bash worker \
    && install -d -o gateway -g gateway -m 711 /data \
    # Whatever is mounted below this folder is out of the worker user's reach, whatever its own mode.
    && install -d -o gateway -g gateway -m 700 /etc/buzz-gateway \
    && ln -s /opt/buzz-gateway/bin/buzz-agent-command /opt/buzz-gateway/bin/buzz-gateway-assistant /usr/local/bin/
COPY --from=build /opt/buzz-gateway /opt/buzz-gateway
COPY deploy/image/buzz-gateway deploy/image/buzz-gateway-health /usr/local/bin/

# No agent command is set here: it would outrank the one in an --env-file.
ENV BUZZ_GATEWAY_DATA_DIR=/data \
    BUZZ_GATEWAY_WORKSPACE=/data/workspace \
    BUZZ_GATEWAY_LISTEN=0.0.0.0:9464
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 9464
HEALTHCHECK --interval=30s --timeout=5s --start-period=30s CMD ["buzz-gateway-health"]
ENTRYPOINT ["tini", "--", "buzz-gateway"]
CMD ["run"]
