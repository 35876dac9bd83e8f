{{- if and (gt (int .Values.replicas) 1) (not .Values.databaseSecret) }}
{{- fail "Replicas cannot share SQLite. Set databaseSecret, or replicas to 1." }}
{{- end }}
{{- $env := dict
  "BUZZ_RELAY_URL" (required "Set relay.url to the relay's public address." .Values.relay.url)
  "BUZZ_GATEWAY_RELAY_DIAL" .Values.relay.dial
  "BUZZ_GATEWAY_AGENTS_DIR" "/etc/buzz-gateway/agents"
  "BUZZ_GATEWAY_STOP_GRACE" (toString .Values.stopGrace)
  "BUZZ_GATEWAY_DATABASE_URL_FILE" (ternary "/etc/buzz-gateway/database/url" "" (not (empty .Values.databaseSecret)))
  "BUZZ_GATEWAY_SANDBOX" (ternary "on" "" .Values.sandbox)
  "BUZZ_GATEWAY_WORKER_USER" (ternary "worker" "" .Values.workerUser) }}
{{- /* Some volumes come writable by everyone, so the store has a folder of its own. */}}
{{- $_ := set $env "BUZZ_GATEWAY_DATA_DIR" "/data/store" }}
{{- $secrets := dict
  "agents" (required "Set agentsSecret to a Secret with one NAME.env for each agent." .Values.agentsSecret)
  "shared" .Values.sharedSecret
  "database" .Values.databaseSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: {{ if .Values.databaseSecret }}RollingUpdate{{ else }}Recreate{{ end }}
  selector:
    matchLabels: {{- include "gateway.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gateway.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service called buzz or buzz-gateway would otherwise set variables that look like settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add (ceil .Values.stopGrace | int) 25 }}
      securityContext:
        runAsNonRoot: {{ not .Values.workerUser }}
        runAsUser: {{ ternary 0 10001 .Values.workerUser }}
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: "{{ required "Set image.repository to where you pushed the image." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run{{ if .Values.sharedSecret }}, --env-file, /etc/buzz-gateway/shared/gateway.env{{ end }}]
          env:
            {{- range $name, $value := mergeOverwrite $env .Values.env }}
            {{- if ne (toString $value) "" }}
            - name: {{ $name | quote }}
              {{- /* toJson keeps a large number out of scientific notation. */}}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9464}
          # The port opens after the store has been migrated.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if .Values.workerUser }}
              add: [SETUID, SETGID, KILL]
              {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /etc/buzz-gateway/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
        {{- if .Values.console.enabled }}
        {{- include "gateway.console" . | nindent 8 }}
        {{- end }}
      volumes:
        - name: data
          {{- if and .Values.databaseSecret (not .Values.persistence.existingClaim) }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "gateway.name" .) }}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ $secret | quote }}, defaultMode: 288} # 0440
        {{- end }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
