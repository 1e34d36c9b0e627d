{{- /* All that lets a device run in a Job. With no image listed, none of it exists. */ -}}
{{- $values := .Values -}}
{{- $jobs := $values.fence.jobs | default dict -}}
{{- if $jobs.images }}
{{- $name := "nodebaton-fence-job" }}
{{- $namespace := .Release.Namespace }}
{{- $object := dict "root" . "name" $name "namespace" $namespace "component" $name }}
{{- /* The trusted agent keeps this one on its node, so it needs no registry. */}}
{{- $runner := include "nodebaton.image" (dict "root" . "name" "nodebaton-fence") }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "nodebaton.metadata" $object }}
{{ include "nodebaton.grant" (dict "root" . "name" $name "namespace" $namespace "accounts" (list $name)) }}
rules:
  # To read its orders and answer them. The policy below leaves it one annotation of its own Job.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch]}
{{ include "nodebaton.grant" (dict "root" . "name" "nodebaton-fence-images" "namespace" $namespace "accounts" (list "nodebaton-trusted")) }}
rules:
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
---
# An agent adds the device's image and Secrets, and keeps the pod off the target.
apiVersion: v1
kind: PodTemplate
{{ include "nodebaton.metadata" $object }}
  annotations:
    nodebaton.io/images: {{ join " " $jobs.images | quote }}
template:
  metadata:
    # Not the agents' name, by which their pods are selected.
    labels:
      {{- include "nodebaton.labels" (dict "root" . "app" $name) | nindent 6 }}
  spec:
    serviceAccountName: {{ $name }}
    restartPolicy: Never
    terminationGracePeriodSeconds: 2
    {{- include "nodebaton.pod" . | nindent 4 }}
    # The control-plane taints of each distribution, but not those of a node that is unhealthy, cordoned or being fenced.
    tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      - {key: node-role.kubernetes.io/controlplane, operator: Exists}
      - {key: node-role.kubernetes.io/master, operator: Exists}
      - {key: node-role.kubernetes.io/etcd, operator: Exists}
      - {key: node-role.kubernetes.io/arbiter, operator: Exists}
      - {key: CriticalAddonsOnly, operator: Exists}
      - {key: node.kubernetes.io/network-unavailable, operator: Exists}
      {{- range $jobs.tolerations }}
      - {{ toJson . }}
      {{- end }}
    {{- include "nodebaton.affinity" (dict "root" . "trusted" true) | nindent 4 }}
    initContainers:
      - name: runner
        image: {{ $runner }}
        command: [/usr/local/bin/nodebaton, fence, copy-runner, /run/nodebaton-runner/nodebaton]
        {{- include "nodebaton.fenceJobContainer" $values | nindent 8 }}
        volumeMounts:
          - {name: runner, mountPath: /run/nodebaton-runner}
    containers:
      - name: fence
        image: {{ first $jobs.images | quote }}
        command:
          - /run/nodebaton-runner/nodebaton
          - fence
          - serve-job
          - --log-format={{ $values.log.format }}
          - --log-level={{ $values.log.level }}
          {{- range $values.fence.allowedParameters }}
          - --fence-allow-parameter={{ . }}
          {{- end }}
        env:
          - name: NODEBATON_NAMESPACE
            valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          - name: NODEBATON_JOB_NAME
            valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
          - name: NODEBATON_JOB_UID
            valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
          {{- with $values.apiServer }}
          {{- include "nodebaton.apiServerEnv" . | nindent 10 }}
          {{- end }}
        {{- include "nodebaton.fenceJobContainer" $values | nindent 8 }}
        volumeMounts:
          - {name: runner, mountPath: /run/nodebaton-runner, readOnly: true}
          - {name: tmp, mountPath: /tmp}
    volumes:
      - {name: runner, emptyDir: {}}
      - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 64Mi}}
{{ include "nodebaton.policy" (dict "root" . "name" "nodebaton-fence-images") }}
# RBAC alone would let a trusted agent run any pod, and a fence agent's image rewrite any Job.
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: ours
      expression: >-
        request.userInfo.username in ['system:serviceaccount:{{ $namespace }}:nodebaton-trusted',
        'system:serviceaccount:{{ $namespace }}:{{ $name }}']
  variables:
    - name: pod
      expression: "(oldObject == null ? object : oldObject).spec.template.spec"
    - name: containers
      expression: variables.pod.containers + variables.pod.?initContainers.orValue([])
    - name: isRunner
      expression: request.userInfo.username.endsWith(':{{ $name }}')
    - name: writable
      expression: "variables.isRunner ? 'nodebaton.io/reply' : 'nodebaton.io/call'"
  validations:
    - expression: variables.pod.?serviceAccountName.orValue('') == '{{ $name }}'
      message: nodebaton may touch only Jobs that run as {{ $name }}
      reason: Forbidden
    - expression: >-
        oldObject != null || variables.containers.all(c, c.image in {{ toJson $jobs.images }} + [{{ $runner }}])
      message: the image is not in the chart's value fence.jobs.images
      reason: Forbidden
    - expression: >-
        oldObject != null || (
        !variables.pod.?hostPID.orValue(false) && !variables.pod.?hostIPC.orValue(false) &&
        variables.pod.?volumes.orValue([]).all(v, has(v.emptyDir) || has(v.secret)) &&
        variables.containers.all(c, !c.?securityContext.?allowPrivilegeEscalation.orValue(true) &&
        c.?securityContext.?capabilities.?drop.orValue([]) == ['ALL'] && !has(c.securityContext.capabilities.add)))
      message: a fence agent's Job gets no privilege, and no volume but emptyDirs and Secrets
      reason: Forbidden
    - expression: >-
        request.operation != 'UPDATE' || (
        object.spec == oldObject.spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        [object, oldObject].all(job, job.metadata.?annotations.orValue({}).all(key, key == variables.writable ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])))
      messageExpression: "'only the annotation ' + variables.writable + ' may be changed'"
      reason: Forbidden
    - expression: >-
        !variables.isRunner ||
        request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([]).exists(pod,
        pod.startsWith(request.name + '-') && size(pod) == size(request.name) + 6)
      message: a pod may answer only for its own Job
      reason: Forbidden
{{- end }}

{{- define "nodebaton.fenceJobContainer" -}}
imagePullPolicy: {{ .image.pullPolicy }}
resources:
  requests: {cpu: 10m, memory: 64Mi}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
