apiVersion: v2
name: relfeed
description: Relevance feedback for any retrieval system, as a gRPC service
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
