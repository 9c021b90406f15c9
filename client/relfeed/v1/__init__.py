"""The generated gRPC API. `make stubs` rewrites it from protos/."""
