{{ include "nodebaton.grant" (dict "root" . "name" "nodebaton-suspension" "accounts" (list "nodebaton-trusted")) }}
rules:
  # To suspend a rollout that was rolled back, and to resume it. The policy below confines the writes.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, watch, patch]}
  - {apiGroups: [apps], resources: [daemonsets/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [get]}
  # The marker, which tells old pods to use their own copy of the configuration, and the key of that copy.
  # The last policy confines this.
  - {apiGroups: [""], resources: [configmaps], verbs: [create, patch, delete]}
  # The suspension deletes the failed pod, so its last lines are kept.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{ include "nodebaton.policy" (dict "root" . "name" "nodebaton-suspension") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [UPDATE], resources: [daemonsets, daemonsets/status]}
  matchConditions:
    - name: trusted-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:nodebaton-trusted'
  variables:
    - name: mark
      expression: "'nodebaton.io/rolled-back'"
    # As maps, so that the fields of later Kubernetes releases are compared too.
    - name: before
      expression: dyn(oldObject)
    - name: after
      expression: dyn(object)
    - name: wasMarked
      expression: variables.mark in oldObject.metadata.?annotations.orValue({})
    - name: isMarked
      expression: variables.mark in object.metadata.?annotations.orValue({})
    - name: usesShim
      expression: >-
        oldObject.spec.template.spec.containers.exists(it, it.?command.orValue([]).exists(word, word.endsWith('nodebaton-shim')))
  validations:
    - expression: >-
        [variables.before, variables.after].all(it, it.spec.all(key,
        key == 'updateStrategy' || variables.before.spec[?key] == variables.after.spec[?key])) &&
        object.spec.updateStrategy.?rollingUpdate == oldObject.spec.updateStrategy.?rollingUpdate
      message: of a DaemonSet's spec, nodebaton may change only updateStrategy.type
      reason: Forbidden
    - expression: >-
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?generateName == oldObject.metadata.?generateName &&
        ['labels', 'annotations'].all(kind, [variables.before, variables.after].all(it, it.metadata[?kind].orValue({}).all(key,
        key == variables.mark || (kind == 'annotations' && key == 'nodebaton.io/resynced-at' && variables.usesShim) ||
        variables.before.metadata[?kind][?key] == variables.after.metadata[?kind][?key])))
      message: of a DaemonSet's metadata, nodebaton may change only the label and the annotation nodebaton.io/rolled-back, and the annotation nodebaton.io/resynced-at
      reason: Forbidden
    # So it cannot start a rollout that somebody else has held back with OnDelete.
    - expression: >-
        variables.wasMarked || (variables.isMarked
        ? variables.usesShim && oldObject.spec.updateStrategy.type == 'RollingUpdate'
        : object.spec.updateStrategy.type == oldObject.spec.updateStrategy.type)
      message: nodebaton may suspend only a rolling DaemonSet that uses the shim, and resume only one that it has suspended
      reason: Forbidden
    - expression: >-
        [variables.before, variables.after].all(it, it.status.all(key,
        key == 'conditions' || variables.before.status[?key] == variables.after.status[?key])) &&
        variables.after.status.?conditions.orValue([]).filter(it, it.type != 'Stalled') ==
        variables.before.status.?conditions.orValue([]).filter(it, it.type != 'Stalled') &&
        (variables.wasMarked || variables.after.status.?conditions.orValue([]).all(it, it in variables.before.status.?conditions.orValue([])))
      message: of a DaemonSet's status, nodebaton may change only the condition Stalled of one that it has suspended
      reason: Forbidden
{{ include "nodebaton.policy" (dict "root" . "name" "nodebaton-markers") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [configmaps]}
  matchConditions:
    - name: trusted-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:nodebaton-trusted'
  variables:
    - name: keys
      expression: >-
        request.name.startsWith('nodebaton-rolled-back-') ? ['checksum'] : request.name.startsWith('nodebaton-copy-key-') ? ['key', 'release'] : []
  validations:
    - expression: >-
        size(variables.keys) > 0 ||
        (request.namespace == '{{ .Release.Namespace }}' && (request.operation == 'CREATE' || (request.operation == 'UPDATE' &&
        (request.name == 'nodebaton-ledger' || request.name.startsWith('nodebaton-orders-')))))
      message: of existing ConfigMaps, nodebaton may change only its ledger, its executors' orders and the markers of rollbacks
      reason: Forbidden
    # Other controllers load ConfigMaps by their labels, annotations or keys.
    - expression: >-
        request.operation == 'DELETE' || size(variables.keys) == 0 ||
        (object.?data.orValue({}).all(key, key in variables.keys) && !has(object.binaryData) && ['labels', 'annotations'].all(kind,
        dyn(object).metadata[?kind] == (oldObject == null ? optional.none() : dyn(oldObject).metadata[?kind])))
      message: markers of rollbacks hold a checksum or a key, and nothing else
      reason: Forbidden
