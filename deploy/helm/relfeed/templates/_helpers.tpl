{{- define "relfeed.name" -}}
{{ ternary .Release.Name (printf "%s-relfeed" .Release.Name) (contains "relfeed" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "relfeed.selector" -}}
app.kubernetes.io/name: relfeed
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "relfeed.metadata" -}}
name: {{ include "relfeed.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "relfeed.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The Secret that is mounted at each subdirectory of /secrets. */}}
{{- define "relfeed.secrets" -}}
{{- $secrets := dict
  "api-keys" .Values.access.apiKeysSecret
  "tls" .Values.access.tlsSecret
  "client-ca" .Values.access.clientCaSecret
  "redis" .Values.redis.passwordSecret
  "redis-ca" .Values.redis.caSecret }}
{{- range $directory, $secret := $secrets }}{{ if $secret }}
{{ $directory }}: {{ $secret | quote }}
{{- end }}{{ end }}
{{- end }}

{{/* 75% of scratchSize. Kubernetes evicts a pod that exceeds the volume's limit, so uploads need headroom. */}}
{{- define "relfeed.cacheDirectoryBytes" -}}
{{- $number := regexFind "^[0-9.]+" .Values.scratchSize }}
{{- $unitBytes := dict "" 1 "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf 0.75 $number (get $unitBytes (trimPrefix $number .Values.scratchSize)) | int64 }}
{{- end }}

{{/* The server's settings, by the names of their flags. */}}
{{- define "relfeed.settings" -}}
{{- $access := .Values.access }}
{{- if not (or $access.apiKeysSecret $access.clientCaSecret $access.allowAnonymous) }}
{{- fail "anyone in the cluster could read and delete sessions: set access.apiKeysSecret or access.clientCaSecret, or else access.allowAnonymous" }}
{{- end }}
{{- if and $access.clientCaSecret (not $access.tlsSecret) }}
{{- fail "access.clientCaSecret needs access.tlsSecret" }}
{{- end }}
{{- if eq (empty .Values.redis.url) (empty .Values.redis.urlSecret) }}
{{- fail "exactly one of redis.url and redis.urlSecret is required: replicas share their sessions through Redis" }}
{{- end }}
{{- /* A password in the user info, or a query parameter whose name contains "password" or is percent-encoded. */}}
{{- $passwordPattern := "(?i)://[^@]*:[^@]+@|[?&][^=&]*(password|%)[^=&]*=" }}
{{- if regexMatch $passwordPattern .Values.redis.url }}
{{- fail "redis.url would show a password to anyone who can list pods: use redis.passwordSecret or redis.urlSecret" }}
{{- end }}
{{- $settings := dict
  "host" "0.0.0.0" "port" 50051 "admin-port" 9090
  "http-port" (ternary 8080 "" .Values.http.enabled)
  "redis-url" .Values.redis.url
  "redis-password-file" (and .Values.redis.passwordSecret "/secrets/redis/password")
  "api-keys-file" (and $access.apiKeysSecret "/secrets/api-keys/api-keys")
  "tls-cert" (and $access.tlsSecret "/secrets/tls/tls.crt")
  "tls-key" (and $access.tlsSecret "/secrets/tls/tls.key")
  "tls-client-ca" (and $access.clientCaSecret "/secrets/client-ca/ca.crt")
  "allow-anonymous" $access.allowAnonymous
  "cache-dir" "/scratch/matrices"
  "cache-dir-size" (include "relfeed.cacheDirectoryBytes" .)
  "drain-delay" .Values.drain.delaySeconds
  "drain-timeout" .Values.drain.timeoutSeconds }}
{{- $reservedFlags := concat (keys $settings) (list "api-keys" "redis-password" "data-dir") }}
{{- range $name, $value := .Values.settings }}
{{- $flag := $name | kebabcase }}
{{- if has $flag $reservedFlags }}
{{- fail (printf "settings.%s is set by the chart: see redis, access, http, scratchSize and drain in values.yaml" $name) }}
{{- end }}
{{- if regexMatch $passwordPattern (toString $value) }}
{{- fail (printf "settings.%s would show a password to anyone who can list pods" $name) }}
{{- end }}
{{- $_ := set $settings $flag $value }}
{{- end }}
{{- toJson $settings }}
{{- end }}
