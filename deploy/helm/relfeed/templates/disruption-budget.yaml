apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "relfeed.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "relfeed.selector" . | nindent 6 }}
