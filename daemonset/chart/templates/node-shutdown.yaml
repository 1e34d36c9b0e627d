{{- /*
In a graceful node shutdown the kubelet reports each pod as ended, and the DaemonSet controller replaces it at once. This
holds two such reports back. The kubelet repeats them, so they get through once an agent has seen the shutdown end, or
else after a time.
*/}}
{{- /* A policy has no clock, but the API server has just put the time into the writer's entry. */}}
{{- $now := "dyn(object).metadata.managedFields.filter(it, has(it.time)).map(it, timestamp(it.time)).max()" }}
{{ include "nodebaton.policy" (dict "root" . "name" "nodebaton-node-shutdown") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchExpressions:
        - {key: pod-template-generation, operator: Exists}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: ends
      expression: >-
        object.status.phase in ['Failed', 'Succeeded'] && oldObject.status.phase in ['Pending', 'Running'] &&
        !has(oldObject.metadata.deletionTimestamp)
    # A pod whose containers all exit with 0 has only the condition.
    - name: by-a-shutdown
      expression: >-
        object.status.?reason.orValue('') in ['Terminated', 'NodeShutdown'] ||
        object.status.?conditions.orValue([]).exists(it, it.type == 'DisruptionTarget' && it.?message.orValue('').contains('node shutdown'))
    - name: not-called-off
      expression: >-
        !oldObject.status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.?reason.orValue('') == 'NodeReadyAgain')
  variables:
    - name: now
      expression: {{ $now }}
    - name: stops
      expression: >-
        object.status.?containerStatuses.orValue([]).map(it, dyn(it).?state.?terminated.?finishedAt.orValue(null))
        .filter(it, it != null).map(it, timestamp(it))
  validations:
    # Its successor would be of the release that was rolled back.
    - expression: >-
        !('nodebaton.io/keep-through-shutdown' in oldObject.metadata.?annotations.orValue({})) ||
        variables.stops.all(it, it + duration('5m') < variables.now)
      message: nodebaton keeps this pod for the node's next boot, because its DaemonSet's rollout was suspended
      reason: Forbidden
    # The controller has no back-off for a DaemonSet that surges, and would make 20 pods a second for the kubelet to reject.
    - expression: >-
        object.status.?reason.orValue('') != 'NodeShutdown' ||
        !object.spec.containers.exists(it, it.?command.orValue([]).exists(word, word.endsWith('nodebaton-shim'))) ||
        timestamp(dyn(object).metadata.creationTimestamp) + duration('1m') < variables.now
      message: nodebaton keeps this pod Pending for the node's next boot
      reason: Forbidden
{{- /* Until the kubelet has stopped a pod, it undoes the mark with which an agent takes the pod out of its Services. */}}
{{ include "nodebaton.policy" (dict "root" . "name" "nodebaton-stopping-pods") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchExpressions:
        - {key: pod-template-generation, operator: Exists}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: kept
      expression: "'nodebaton.io/keep-through-shutdown' in oldObject.metadata.?annotations.orValue({})"
    - name: loses-the-mark
      expression: >-
        object.status.phase in ['Pending', 'Running'] &&
        oldObject.status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.?reason.orValue('') == 'NodeShutdown') &&
        !object.status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.?reason.orValue('') in ['NodeShutdown', 'NodeReadyAgain'])
    # After the boot the pod has new ones.
    - name: same-containers
      expression: >-
        object.status.?containerStatuses.orValue([]).map(it, it.?containerID.orValue('')) ==
        oldObject.status.?containerStatuses.orValue([]).map(it, it.?containerID.orValue(''))
  variables:
    - name: now
      expression: {{ $now }}
  validations:
    # The mark has the time of the agent's clock, which may be far ahead.
    - expression: >-
        oldObject.status.conditions.filter(it, it.type == 'Ready').map(it, variables.now - timestamp(dyn(it).lastTransitionTime))
        .all(age, age > duration('5m') || age < duration('-1m'))
      message: nodebaton keeps this pod not Ready, because its node is shutting down
      reason: Forbidden
{{ include "nodebaton.grant" (dict "root" . "name" "nodebaton-kept-pods" "accounts" (include "nodebaton.accounts" . | fromJsonArray)) }}
rules:
  # To annotate the pods that are kept, and to say that a shutdown has stopped them. The policy below confines this.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
{{ include "nodebaton.policy" (dict "root" . "name" "nodebaton-kept-pods") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: agent
      expression: >-
        ['trusted', 'agent'].exists(it, request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:nodebaton-' + it)
  variables:
    - name: mark
      expression: "'nodebaton.io/keep-through-shutdown'"
    - name: before
      expression: dyn(oldObject)
    - name: after
      expression: dyn(object)
  validations:
    - expression: >-
        request.userInfo.username.endsWith('-trusted') || (
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [oldObject.spec.?nodeName.orValue('')] &&
        [oldObject, object].all(it, variables.mark in it.metadata.?annotations.orValue({})))
      message: an untrusted agent may change only a pod on its own node that is kept through a shutdown
      reason: Forbidden
    # The good pods of an adoption that was suspended have no shim.
    - expression: oldObject.metadata.?ownerReferences.orValue([]).exists(it, it.kind == 'DaemonSet')
      message: nodebaton may change only a DaemonSet's pod
      reason: Forbidden
    - expression: >-
        [variables.before, variables.after].all(it,
        it.metadata.all(key, key in ['annotations', 'managedFields'] || variables.before.metadata[?key] == variables.after.metadata[?key]) &&
        it.metadata.?annotations.orValue({}).all(key,
        key == variables.mark || variables.before.metadata.?annotations[?key] == variables.after.metadata.?annotations[?key]) &&
        it.status.all(key, key == 'conditions' || variables.before.status[?key] == variables.after.status[?key])) &&
        variables.after.status.?conditions.orValue([]).all(it,
        it in variables.before.status.?conditions.orValue([]) || (it.type == 'Ready' && it.status == 'False')) &&
        variables.before.status.?conditions.orValue([]).all(it, it.type == 'Ready' || it in variables.after.status.?conditions.orValue([]))
      message: of a pod, nodebaton may only set the annotation nodebaton.io/keep-through-shutdown and mark it as not Ready
      reason: Forbidden
