# docker build -t levee .
# docker run -p 8080:8080 -e LEVEE_ORIGIN=http://api:3000 -e LEVEE_TTL=30s levee
# docker run -p 8080:8080 -v "$PWD/config:/etc/levee:ro" levee   # config/ holds proxy.toml

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked \
    && install -s target/release/levee /levee

# The C library and CA certificates, with no shell or package manager.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /levee /usr/local/bin/levee
# By number, so that Kubernetes can verify `runAsNonRoot`.
USER 65532:65532
WORKDIR /etc/levee
# Without a token, an admin listener off loopback serves only probes and metrics.
ENV LEVEE_LISTEN=0.0.0.0:8080 \
    LEVEE_ADMIN_LISTEN=0.0.0.0:9180
EXPOSE 8080 9180
ENTRYPOINT ["/usr/local/bin/levee"]
CMD ["run"]
