# Adds HTTP/JSON to compose.yaml: docker compose -f deploy/compose.yaml -f deploy/compose.http.yaml up
services:
  relfeed-1:
    environment: { RELFEED_HTTP_PORT: "8080" }
    ports: ["127.0.0.1:8080:8080"]

  relfeed-2:
    environment: { RELFEED_HTTP_PORT: "8080" }
    ports: ["127.0.0.1:8081:8080"]
