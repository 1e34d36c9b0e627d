{{/*
The labels of every object and pod. Takes "root", and perhaps "component", "app" for a pod that must not pass for
an agent, and further "labels".
*/}}
{{- define "nodebaton.labels" -}}
{{- $labels := dict -}}
{{- range $given := list .root.Values.additionalLabels .labels -}}
{{- range $key, $value := $given -}}
{{- if has $key (list "app.kubernetes.io/name" "app.kubernetes.io/component") -}}
{{- fail (printf "the label %s selects the agents; take it out of additionalLabels and metrics.serviceMonitor.labels" $key) -}}
{{- end -}}
{{- $_ := set $labels $key (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- end -}}
{{- end -}}
app.kubernetes.io/name: {{ .app | default "nodebaton" }}
{{- with .component }}
app.kubernetes.io/component: {{ trimPrefix "nodebaton-" . }}
{{- end }}
{{- with $labels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The metadata of every object. Takes what the labels take, "name", and perhaps "namespace" and "annotations". */}}
{{- define "nodebaton.metadata" -}}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "nodebaton.labels" . | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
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
"namespace" unless the role is for the whole cluster, and perhaps "annotations".
*/}}
{{- define "nodebaton.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "nodebaton.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  {{- range .accounts }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.root.Release.Namespace | quote }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "nodebaton.metadata" . }}
{{- end }}

{{/* The service accounts of all agents, as a JSON array. */}}
{{- define "nodebaton.accounts" -}}
["nodebaton-trusted"{{ if ne (toString .Values.trustedNodes) "all" }}, "nodebaton-agent"{{ end }}]
{{- end }}

{{/* The binding that enforces an admission policy, and the head of that policy. Takes "root" and "name". */}}
{{- define "nodebaton.policy" -}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "nodebaton.metadata" . }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "nodebaton.metadata" . }}
{{- end }}

{{/* What all our pods have in their spec. Takes the root. */}}
{{- define "nodebaton.pod" -}}
# It must work while the CNI and cluster DNS are down.
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector:
  {{- include "nodebaton.nodeSelector" . | nindent 2 }}
{{- end }}

{{/* The files that trusted agents mount, as the data of a Secret in YAML, or nothing. Takes the root. */}}
{{- define "nodebaton.fenceFiles" -}}
{{- $files := dict -}}
{{- range $name, $text := .Values.fence.files -}}
{{- $_ := set $files $name (b64enc $text) -}}
{{- end -}}
{{- with .Values.fence.caCertificates -}}
{{- $_ := set $files "ca-certificates.crt" (b64enc .) -}}
{{- end -}}
{{- with $files }}{{ toYaml . }}{{ end -}}
{{- end }}
