{{/*
One DaemonSet of agents. Takes "root", and "trusted" to say which. Their node affinities are each other's
opposite, so that each node runs exactly one agent.
*/}}
{{- define "nodebaton.daemonset" -}}
{{- $values := .root.Values -}}
{{- $name := ternary "nodebaton-trusted" "nodebaton-agent" .trusted -}}
{{- $trust := include "nodebaton.trust" .root | fromJson -}}
{{- /* Both DaemonSets share it, so the duty also passes between them when a node's trust changes. */ -}}
{{- $dir := printf "--dir=/run/nodebaton/%s/nodebaton" .root.Release.Namespace -}}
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
  # The agent is handed over like any daemon, so a release that does not work goes back to the old pod.
  minReadySeconds: {{ int $values.minReadySeconds }}
  updateStrategy:
    rollingUpdate:
      maxSurge: {{ ternary "1" "10%" .trusted }}
      maxUnavailable: 0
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
            {{- include "nodebaton.trustTerms" (dict "trust" $trust "trusted" .trusted) | nindent 12 }}
      {{- end }}
      containers:
        # No port is declared: it would become a hostPort, and keep the next agent Pending.
        - name: agent
          image: {{ include "nodebaton.image" (dict "root" .root "name" (ternary "nodebaton-fence" "nodebaton" .trusted)) }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          command:
            - /usr/local/bin/nodebaton-shim
            - run
            - {{ $dir }}
            - --unit=agent
            - --ready=http://127.0.0.1:{{ $values.port }}/readyz
            - --live=http://127.0.0.1:{{ $values.port }}/healthz
            - --check-interval=10s
            - --check-timeout=5s
            - --check-failures=6
            - --stop-timeout=15s
            - --log-format={{ $values.log.format }}
            - --
            - /usr/local/bin/nodebaton
          args:
            - agent
            - --listen=0.0.0.0:{{ $values.port }}
            - --log-format={{ $values.log.format }}
            - --log-level={{ $values.log.level }}
            {{- if .trusted }}
            - --trusted
            {{- with $values.maintenance }}
            - --maintenance-max-nodes={{ .maxNodes }}
            - --maintenance-max-unavailable={{ .maxUnavailable }}
            {{- end }}
            {{- range $values.fence.allowedParameters }}
            - --fence-allow-parameter={{ . }}
            {{- end }}
            {{- end }}
          env:
            - name: NODEBATON_ID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NODEBATON_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODEBATON_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- with $values.apiServer }}
            {{- include "nodebaton.apiServerEnv" . | nindent 12 }}
            {{- end }}
          # The shim answers, since the port may be the other pod's.
          readinessProbe:
            exec: {command: [/usr/local/bin/nodebaton-shim, probe, ready, {{ $dir }}, --unit=agent]}
            periodSeconds: 5
            failureThreshold: 1
            timeoutSeconds: 6
          livenessProbe:
            exec: {command: [/usr/local/bin/nodebaton-shim, probe, live, {{ $dir }}, --unit=agent]}
            periodSeconds: 30
            timeoutSeconds: 6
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
            - {name: journal, mountPath: /var/lib/nodebaton}
            {{- if .trusted }}
            - {name: tmp, mountPath: /tmp}
            {{- end }}
      volumes:
        - name: locks
          hostPath: {path: /run/nodebaton, type: DirectoryOrCreate}
        - name: journal
          hostPath: {path: /var/lib/nodebaton, type: DirectoryOrCreate}
        {{- if .trusted }}
        # Some fence agents keep cookies or keys in temporary files, which should not reach a disk.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        {{- end }}
{{- end }}
