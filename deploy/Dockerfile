# From the root of a clone: docker build -f deploy/Dockerfile -t relfeed .
# BASE is any image with glibc, a shell, and python3 (3.14 or later) with its venv module.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY deploy/requirements.txt /source/
RUN python3 -m venv /opt/relfeed \
    && /opt/relfeed/bin/pip install --only-binary :all: --no-deps -r /source/requirements.txt
COPY . /source
# The pins must satisfy the extra, or this fails. Then pip and the libraries' test suites are removed.
RUN /opt/relfeed/bin/pip wheel --no-deps --wheel-dir /wheels /source \
    && /opt/relfeed/bin/pip install --no-index "$(echo /wheels/*.whl)[runtime]" \
    && /opt/relfeed/bin/pip uninstall --yes pip setuptools \
    && find /opt/relfeed -type d -name tests -prune -exec rm -r {} +

FROM ${BASE}
COPY --from=build /opt/relfeed /opt/relfeed
RUN install -d -m 770 -o 10001 -g 0 /var/lib/relfeed
# XDG variables set the data directory, since RELFEED_DATA_DIR would conflict with RELFEED_REDIS_URL.
ENV PATH=/opt/relfeed/bin:/usr/local/bin:/usr/bin:/bin \
    XDG_DATA_HOME=/var/lib \
    XDG_CACHE_HOME=/var/lib/relfeed/cache \
    RELFEED_HOST=0.0.0.0 \
    RELFEED_ADMIN_PORT=9090
USER 10001:10001
VOLUME /var/lib/relfeed
# 8080 is for HTTP/JSON, which RELFEED_HTTP_PORT=8080 enables.
EXPOSE 50051 8080 9090
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python3", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['RELFEED_ADMIN_PORT'])); \
c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["relfeed"]
CMD ["serve"]
