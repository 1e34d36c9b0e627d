{{/* Selects one of the two kinds of agent. Takes the account's name. */}}
{{- define "nodebaton.labels" -}}
app.kubernetes.io/name: nodebaton
app.kubernetes.io/component: {{ trimPrefix "nodebaton-" . }}
{{- end }}

{{/* trustedNodes as JSON: {} for all nodes, else {"key": ..} and perhaps "value". */}}
{{- define "nodebaton.trust" -}}
{{- $text := toString .Values.trustedNodes -}}
{{- $name := "[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?" -}}
{{- $prefix := `(node-role|([a-z0-9-]+\.)*node-restriction)\.kubernetes\.io` -}}
{{- if eq $text "all" -}}
{}
{{- else if not (regexMatch (printf "^%s/%s(=(%s)?)?$" $prefix $name $name) $text) -}}
{{- fail (printf "trustedNodes is %q, but must be \"all\", or a LABEL or LABEL=VALUE that a kubelet cannot give itself. Use a label that begins with node-restriction.kubernetes.io/ or node-role.kubernetes.io/" $text) -}}
{{- else if contains "=" $text -}}
{{- $parts := splitList "=" $text -}}
{{- dict "key" (first $parts) "value" (last $parts) | toJson -}}
{{- else -}}
{{- dict "key" $text | toJson -}}
{{- end -}}
{{- end }}

{{/* Selects the trusted nodes, or the others. Takes "trust", which is not empty, and "trusted". */}}
{{- define "nodebaton.trustTerms" -}}
nodeSelectorTerms:
  - matchExpressions:
      - key: {{ quote .trust.key }}
        {{- if hasKey .trust "value" }}
        operator: {{ ternary "In" "NotIn" .trusted }}
        values: [{{ quote .trust.value }}]
        {{- else }}
        operator: {{ ternary "Exists" "DoesNotExist" .trusted }}
        {{- end }}
{{- end }}

{{/* One of our images, in quotes. Takes "root" and "name". */}}
{{- define "nodebaton.image" -}}
{{- $image := .root.Values.image -}}
{{- printf "%s/%s:%s" (trimSuffix "/" $image.registry) .name ($image.tag | default .root.Chart.AppVersion | toString) | quote -}}
{{- end }}

{{/* The variables through which a pod finds the API server. */}}
{{- define "nodebaton.apiServerEnv" -}}
{{- $text := toString . -}}
{{- $host := regexFind `^([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\])` $text -}}
{{- $port := trimPrefix $host $text | default ":6443" -}}
{{- if not (and $host (regexMatch "^:[1-9][0-9]{0,4}$" $port) (le (trimPrefix ":" $port | atoi) 65535)) -}}
{{- fail (printf "apiServer is %q, but must be HOST or HOST:PORT with no scheme, as in 10.0.0.1:6443 or [fd00::1]:6443" $text) -}}
{{- end -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ trimAll "[]" $host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ trimPrefix ":" $port | quote }}
{{- end }}

{{/*
A binding, and the head of its role; the caller adds the rules. Takes "root", "name" and "accounts",
and "namespace" unless the role is for the whole cluster.
*/}}
{{- define "nodebaton.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "nodebaton.grantMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  {{- range .accounts }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.root.Release.Namespace | quote }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "nodebaton.grantMetadata" . }}
{{- end }}

{{- define "nodebaton.grantMetadata" -}}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    app.kubernetes.io/name: nodebaton
{{- end }}
