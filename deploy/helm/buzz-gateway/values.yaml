image:
  # Required: where you pushed the image that you built.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

relay:
  # Required: the relay's public address.
  url: ""
  # Where to connect, such as ws://buzz.buzz.svc:3000.
  dial: ""

# Required: a Secret with one NAME.env key for each agent. Changes are taken up without a restart.
agentsSecret: ""
# A Secret whose key gateway.env holds what all agents share, such as a provider's API key.
sharedSecret: ""
# A Secret whose key url holds postgresql://… Without it, the store is SQLite on the volume.
databaseSecret: ""

# More than 1 needs databaseSecret.
replicas: 1

# Settings that are not secret. They outrank sharedSecret, and an agent's own file outranks them.
env: {}

# Seconds that a stop waits for running turns.
stopGrace: 20

# Run workers in the sandbox, with no key inside. It uses Landlock, so the pod needs no privilege for it.
sandbox: false

# Run workers as another user. The container starts as root with SETUID, SETGID and KILL, and drops to its own
# user at once. That meets the `baseline` Pod Security level; otherwise the pod meets `restricted`.
workerUser: false

# The volume holds the SQLite store, workspaces and logins. With databaseSecret each pod has an emptyDir instead,
# unless existingClaim names a ReadWriteMany claim.
persistence:
  size: 10Gi
  storageClass: ""
  existingClaim: ""

# Workers run in this container, so size it for them.
resources:
  requests: {cpu: 250m, memory: 1Gi}

# The web console, in a second container. Reach it with `kubectl port-forward deploy/NAME 9465`.
console:
  enabled: false
  # A Secret whose key token holds the login. Without it, a random login link is in the container's log.
  tokenSecret: ""
  resources:
    requests: {cpu: 10m, memory: 96Mi}

# Both need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

nodeSelector: {}
tolerations: []
affinity: {}
