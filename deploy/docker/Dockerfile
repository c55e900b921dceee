# From the repository's root: docker build -f deploy/docker/Dockerfile -t actfeed:0.1.0 .
# The full image has the compiler for the C kernels.
FROM python:3.12 AS build
COPY . /source
# Add "cloud" to serve stores from buckets.
ARG EXTRAS=""
RUN python /source/deploy/install_daemon.py /opt/actfeed $EXTRAS

FROM python:3.12-slim
COPY --from=build /opt/actfeed /opt/actfeed
RUN useradd --uid 10001 --user-group --no-create-home actfeed \
    && install -d -o actfeed -g actfeed /var/cache/actfeed
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV PATH=/opt/actfeed/bin:$PATH XDG_CACHE_HOME=/var/cache
# Without TLS, set ACTFEED_BULK_PORT=7443 and publish that port too, to send rows over plain TCP.
EXPOSE 7440 7441 7443
ENTRYPOINT ["actfeed"]
# The daemon refuses these addresses until it is given credentials, or --insecure.
CMD ["serve", "/data", "--listen", "0.0.0.0:7440", "--metrics", "0.0.0.0:7441"]
