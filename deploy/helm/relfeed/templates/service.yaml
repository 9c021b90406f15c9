# Headless: the name resolves to every ready pod, and the SDK spreads its connections over them.
apiVersion: v1
kind: Service
metadata:
  {{- include "relfeed.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "relfeed.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    {{- if .Values.http.enabled }}
    - { name: http, port: 8080, targetPort: http }
    {{- end }}
