{{- $accounts := include "nodebaton.accounts" . | fromJsonArray }}
{{- range $accounts }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "nodebaton.metadata" (dict "root" $ "name" . "namespace" $.Release.Namespace "component" .) }}
{{- end }}
{{ include "nodebaton.grant" (dict "root" . "name" "nodebaton-agent" "accounts" $accounts) }}
rules:
  # To follow its own Node and annotate it. An admission policy holds untrusted agents to that.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # To order the hand-offs of its node's pods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
