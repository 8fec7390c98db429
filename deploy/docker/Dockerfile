# From the repository's root:
#
#   docker build -f deploy/docker/Dockerfile -t muster .
#   docker build -f deploy/docker/Dockerfile -t muster:gpu --build-arg CUDA=13 .

# Debian 12, or a system like it.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE} AS package
# 12 or 13, for an image that can use GPUs. The driver comes from the host.
ARG CUDA
ARG NCCL=2.30.*
COPY deploy/docker/fetch-nvidia /
RUN mkdir -p /nvidia/runtime && if [ -n "$CUDA" ]; then bash /fetch-nvidia "$CUDA" "$NCCL"; fi
# A package that `./dev package deb` has built on the base image's release, such
# as build/dist/muster_0.2.0_amd64.deb. Without one, this stage compiles muster.
ARG PACKAGE
COPY . /source
RUN cd /source \
    && if [ -z "$PACKAGE" ]; then rm -rf build && CUDAToolkit_ROOT=/nvidia ./dev package deb; fi \
    && cp ${PACKAGE:-build/dist/muster_*.deb} /muster.deb
RUN [ -z "$CUDA" ] || dpkg-deb --fsys-tarfile /muster.deb | grep -ac libnccl.so.2 >/dev/null \
    || { echo "This package was built without CUDA or NCCL. Leave out PACKAGE." >&2; exit 1; }

FROM ${BASE_IMAGE}
COPY --from=package /nvidia/runtime /usr/local
# The user has a fixed number, so that containers can share a socket. A new
# volume on either folder takes that folder's owner.
RUN useradd --uid 10001 --user-group --home-dir /nonexistent --shell /usr/sbin/nologin muster \
    && install -d -o muster -g muster /run/muster /etc/muster/tls \
    && ldconfig
COPY --from=package /muster.deb /tmp/
RUN apt-get update \
    && apt-get install -y --no-install-recommends /tmp/muster.deb \
    && apt-get clean \
    && rm -rf /tmp/muster.deb /var/lib/apt/lists/*
USER 10001:10001
EXPOSE 7070
# Only this container's daemon is asked: a worker is well without its peers.
HEALTHCHECK --interval=5s --timeout=5s --retries=3 CMD ["muster", "status", "--local"]
CMD ["musterd"]
