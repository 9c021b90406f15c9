image:
  repository: "" # required: where you pushed the image of deploy/Dockerfile
  tag: "" # by default, the chart's appVersion
  pullSecrets: [] # names

redis:
  url: "" # without any password: redis://, rediss:// or redis+sentinel://
  urlSecret: "" # in place of url: a Secret with the key `url`, which may contain passwords
  passwordSecret: "" # a Secret with the key `password`
  caSecret: "" # a Secret with the key `ca.crt`; add ?ssl_ca_certs=/secrets/redis-ca/ca.crt to the URL

# The chart needs apiKeysSecret, clientCaSecret or allowAnonymous.
access:
  apiKeysSecret: "" # a Secret with the key `api-keys`: lines of TENANT:KEY
  tlsSecret: "" # a Secret with the keys `tls.crt` and `tls.key`
  clientCaSecret: "" # a Secret with the key `ca.crt`; requires client certificates
  allowAnonymous: false

http:
  enabled: false # also serve HTTP/JSON, on port 8080

# Flags of `relfeed serve`, without the leading dashes.
settings:
  cache-size: 512MiB # in each worker

# A pod runs one worker for each core of its CPU limit.
resources:
  requests: { cpu: "2", memory: 2Gi }
  limits: { cpu: "2", memory: 4Gi }
scratchSize: 20Gi # the volume on which workers share large matrices; cache-dir-size is 75% of it

replicas: 2 # with autoscaling, the minimum
autoscaling:
  enabled: true
  maxReplicas: 10
  cpuPercent: 60
maxUnavailable: 1 # the disruption budget

drain:
  delaySeconds: 5 # a stopping pod keeps serving while it is removed from DNS
  timeoutSeconds: 20 # and then waits for calls in flight

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
