{{/*
One DaemonSet of agents. Takes "root", and "trusted" to say which. Their node affinities are each other's
opposite, so that each node runs exactly one agent.
*/}}
{{- define "nodebaton.daemonset" -}}
{{- $values := .root.Values -}}
{{- $name := ternary "nodebaton-trusted" "nodebaton-agent" .trusted -}}
{{- $trust := include "nodebaton.trust" .root | fromJson -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "nodebaton.labels" $name | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "nodebaton.labels" $name | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ ternary "1" "10%" .trusted }}
  template:
    metadata:
      labels:
        {{- include "nodebaton.labels" $name | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- with $values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      # The agent must work while the CNI and cluster DNS are down.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      {{- if $trust }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: {{ quote $trust.key }}
                    {{- if hasKey $trust "value" }}
                    operator: {{ ternary "In" "NotIn" .trusted }}
                    values: [{{ quote $trust.value }}]
                    {{- else }}
                    operator: {{ ternary "Exists" "DoesNotExist" .trusted }}
                    {{- end }}
      {{- end }}
      containers:
        # No port is declared: it would become a hostPort, and keep the other agent Pending when a node's trust changes.
        - name: agent
          image: {{ printf "%s/%s:%s" (trimSuffix "/" $values.image.registry) (ternary "nodebaton-fence" "nodebaton" .trusted) ($values.image.tag | default .root.Chart.AppVersion | toString) | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          args:
            - agent
            - --listen=0.0.0.0:{{ $values.port }}
            - --log-format={{ $values.log.format }}
            - --log-level={{ $values.log.level }}
            {{- if .trusted }}
            - --trusted
            {{- range $values.fence.allowedParameters }}
            - --fence-allow-parameter={{ . }}
            {{- end }}
            {{- end }}
          env:
            - name: NODEBATON_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODEBATON_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- with $values.apiServer }}
            {{- include "nodebaton.apiServerEnv" . | nindent 12 }}
            {{- end }}
          # Its short period has the pod Ready within a second, while an idle agent is rarely woken.
          startupProbe:
            httpGet: {host: 127.0.0.1, port: {{ $values.port }}, path: /healthz}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $values.port }}, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $values.port }}, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 10m, memory: {{ ternary "64Mi" "16Mi" .trusted }}}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            {{- with $values.seLinuxType }}
            seLinuxOptions: {type: {{ quote . }}}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: locks, mountPath: /run/nodebaton}
            {{- if .trusted }}
            - {name: tmp, mountPath: /tmp}
            {{- end }}
      volumes:
        - name: locks
          hostPath: {path: /run/nodebaton, type: DirectoryOrCreate}
        {{- if .trusted }}
        # Some fence agents keep cookies or keys in temporary files, which should not reach a disk.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        {{- end }}
{{- end }}
