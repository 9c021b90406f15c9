{{- $secrets := include "relfeed.secrets" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "relfeed.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels:
      {{- include "relfeed.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "relfeed.selector" . | nindent 8 }}
      annotations:
        {{- merge (dict) .Values.podAnnotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090") | toYaml | nindent 8 }}
    spec:
      # A Service named relfeed would otherwise set RELFEED_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: relfeed
          image: {{ printf "%s:%s" (required "image.repository is required: build deploy/Dockerfile and push it" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
          env:
            {{- range $flag, $value := include "relfeed.settings" . | fromJson }}
            {{- /* toJson writes a million as 1000000, where quote writes 1e+06. */}}
            {{- with ternary $value (toJson $value) (kindIs "string" $value) }}
            - name: {{ printf "RELFEED_%s" ($flag | upper | replace "-" "_") | quote }}
              value: {{ quote . }}
            {{- end }}
            {{- end }}
            {{- with .Values.redis.urlSecret }}
            - name: RELFEED_REDIS_URL
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: url }
            {{- end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            {{- if .Values.http.enabled }}
            - { name: http, containerPort: 8080 }
            {{- end }}
            - { name: admin, containerPort: 9090 }
          # Not /readyz: a pod must stay up while the store is full, so that sessions can be deleted.
          startupProbe:
            httpGet: { path: /livez, port: admin }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /livez, port: admin }
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
            - { name: tmp, mountPath: /tmp }
            {{- range $directory, $_ := $secrets }}
            - { name: {{ $directory }}, mountPath: /secrets/{{ $directory }}, readOnly: true }
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: { sizeLimit: {{ quote .Values.scratchSize }} }
        - name: tmp
          emptyDir: {}
        {{- range $directory, $secret := $secrets }}
        - name: {{ $directory }}
          secret: { secretName: {{ quote $secret }}, defaultMode: 0440 }
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "relfeed.selector" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
