{{- /* It listens on the pod's loopback, which `kubectl port-forward` reaches and no Service does. */}}
{{- define "gateway.console" -}}
- name: console
  image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args: [console{{ if .Values.console.tokenSecret }}, --no-link{{ end }}]
  env:
    - name: BUZZ_GATEWAY_DATA_DIR
      value: {{ get .Values.env "BUZZ_GATEWAY_DATA_DIR" | default "/data/store" | quote }}
    {{- if .Values.databaseSecret }}
    - {name: BUZZ_GATEWAY_DATABASE_URL_FILE, value: /etc/buzz-gateway/database/url}
    {{- end }}
    {{- with .Values.console.tokenSecret }}
    - name: BUZZ_GATEWAY_CONSOLE_TOKEN
      valueFrom:
        secretKeyRef: {name: {{ . | quote }}, key: token}
    {{- end }}
  securityContext:
    runAsUser: 10001
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  resources: {{- toYaml .Values.console.resources | nindent 4 }}
  volumeMounts:
    - {name: data, mountPath: /data}
    - {name: tmp, mountPath: /tmp}
    {{- if .Values.databaseSecret }}
    - {name: database, mountPath: /etc/buzz-gateway/database, readOnly: true}
    {{- end }}
{{- end }}
