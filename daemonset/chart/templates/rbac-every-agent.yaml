{{- $accounts := list "nodebaton-trusted" }}
{{- if ne (toString .Values.trustedNodes) "all" }}
{{- $accounts = append $accounts "nodebaton-agent" }}
{{- end }}
{{- range $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "nodebaton.labels" . | nindent 4 }}
{{- end }}
{{ include "nodebaton.grant" (dict "root" . "name" "nodebaton-agent" "accounts" $accounts) }}
rules:
  # To follow its own Node and annotate it.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # To order the hand-offs of its node's pods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
