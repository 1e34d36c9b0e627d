{{/*
A Job that runs `nodebaton`, and its account. Takes "root", "name", "events", "args", "retries" and the "census".
*/}}
{{- define "nodebaton.hook" -}}
{{- $root := .root -}}
{{- $object := dict "root" $root "name" .name "namespace" $root.Release.Namespace "component" .name -}}
---
apiVersion: v1
kind: ServiceAccount
{{ include "nodebaton.metadata" (set $object "annotations" (include "nodebaton.hookRights" .events | fromYaml)) }}
---
apiVersion: batch/v1
kind: Job
{{ include "nodebaton.metadata" (omit $object "annotations") }}
  annotations:
    helm.sh/hook: {{ .events }}
    helm.sh/hook-weight: "1"
    # One that has failed stays for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: {{ .retries }}
  # Less than Helm's usual timeout, so that no pod starts after Helm has given up.
  activeDeadlineSeconds: 280
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        {{- include "nodebaton.labels" (dict "root" $root "app" "nodebaton-hook" "component" .name) | nindent 8 }}
    spec:
      serviceAccountName: {{ .name }}
      restartPolicy: Never
      # The Job ends only when its pods are gone, and a dead node's kubelet would never say so.
      terminationGracePeriodSeconds: 0
      {{- include "nodebaton.pod" $root | nindent 6 }}
      {{- include "nodebaton.hookPlacement" . | nindent 6 }}
      containers:
        - name: nodebaton
          image: {{ include "nodebaton.image" (dict "root" $root "name" "nodebaton") }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          command: [/usr/local/bin/nodebaton]
          args: {{ toJson .args }}
          {{- with $root.Values.apiServer }}
          env:
            {{- include "nodebaton.apiServerEnv" . | nindent 12 }}
          {{- end }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The annotations of an account, role or binding that exists only while a hook runs. Takes the events. */}}
{{- define "nodebaton.hookRights" -}}
helm.sh/hook: {{ . }}
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{/* Any node that is alive, and a trusted one if there are any, since the pod's token is worth stealing. */}}
{{- define "nodebaton.hookPlacement" -}}
{{- $keys := concat (list "node.kubernetes.io/not-ready") .census.taints -}}
{{- range .root.Values.tolerations }}{{ $keys = append $keys (.key | default "") }}{{ end -}}
tolerations:
  - {effect: NoSchedule, operator: Exists}
  {{- range without (uniq $keys) "" "node.kubernetes.io/unreachable" "node.kubernetes.io/out-of-service" }}
  - {effect: NoExecute, operator: Exists, key: {{ quote . }}}
  {{- end }}
  # It matches no taint, but keeps the API server from adding the one that does.
  - {effect: NoExecute, operator: Equal, key: node.kubernetes.io/unreachable, value: never}
{{- $trusted := dict "root" .root "trusted" true }}
{{- if .census.trusted }}
{{ include "nodebaton.affinity" $trusted }}
{{- else }}
{{- $preferred := list }}
{{- range (include "nodebaton.requiredAffinity" $trusted | fromJson).nodeSelectorTerms }}
{{- $preferred = append $preferred (dict "weight" 100 "preference" .) }}
{{- end }}
{{ include "nodebaton.affinity" (dict "root" .root "base" (dict "nodeAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $preferred))) }}
{{- end }}
{{- end }}
