# Two images: `--target agent` holds the two static programs, and `--target fence` adds the ClusterLabs fence agents.
# To use programs that are built already, pass their directory: `--build-context programs=DIR`.

ARG BUILDER_BASE=docker.io/library/rust:1.95-bookworm
ARG AGENT_BASE=scratch
# Debian or a derivative.
ARG FENCE_BASE=docker.io/library/debian:bookworm-slim

FROM ${BUILDER_BASE} AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package nodebaton --package nodebaton-shim \
 && install -D -t /out target/*/release/nodebaton target/*/release/nodebaton-shim

FROM scratch AS programs
COPY --from=build /out/ /

FROM ${AGENT_BASE} AS agent
COPY --from=programs /nodebaton /nodebaton-shim /usr/local/bin/
ENV PATH=/usr/local/bin:/usr/bin:/bin
ENTRYPOINT ["/usr/local/bin/nodebaton"]

FROM ${FENCE_BASE} AS fence
# Beside the agents, the programs that they run to reach BMCs, PDUs and hypervisors.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates fence-agents gnutls-bin ipmitool openssh-client snmp telnet \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/*
COPY --from=programs /nodebaton /nodebaton-shim /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/nodebaton"]
