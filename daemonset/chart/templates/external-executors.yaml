{{- /*
Each executor has two ConfigMaps, and nobody can write to both. They have no data here, so an upgrade leaves
theirs alone. `nodebaton executor bundle` makes the ServiceAccount and the signing key.
*/}}
{{- $grant := dict "root" . "namespace" .Release.Namespace }}
{{- range $name := .Values.externalExecutors }}
{{- $account := printf "nodebaton-executor-%s" $name }}
{{- $orders := printf "nodebaton-orders-%s" $name }}
{{- $report := printf "nodebaton-report-%s" $name }}
{{- range $component, $object := dict "executor-orders" $orders "executor-report" $report }}
---
apiVersion: v1
kind: ConfigMap
{{ include "nodebaton.metadata" (merge (dict "name" $object "component" $component) $grant) }}
{{- end }}
{{ include "nodebaton.grant" (merge (dict "name" $account "accounts" (list $account)) $grant) }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $orders }}], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $report }}], verbs: [get, patch]}
  # To renew its own credentials.
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ $account }}], verbs: [create]}
{{ include "nodebaton.grant" (merge (dict "name" $orders "accounts" (list "nodebaton-trusted")) $grant) }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $orders }}], verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $report }}], verbs: [get, list, watch]}
{{- end }}
