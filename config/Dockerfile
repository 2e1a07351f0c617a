# From the repository's root: docker build --file config/Dockerfile --tag consul-shim .
FROM rust:1-bookworm AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY benches benches
RUN cargo build --release --locked

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /build/target/release/consul-shim /usr/local/bin/
RUN install --directory --owner 10001 --group 10001 /var/lib/consul-shim
USER 10001:10001
ENV STATE_DIRECTORY=/var/lib/consul-shim
# A published port does not reach a container's loopback. With --network host, set this to 127.0.0.1:8550.
ENV CONSUL_SHIM_LISTEN=0.0.0.0:8550
VOLUME /var/lib/consul-shim
EXPOSE 8550
ENTRYPOINT ["consul-shim"]
CMD ["serve"]
