{{ include "nodebaton.grant" (dict "root" . "name" "nodebaton-prune" "namespace" .Release.Namespace "accounts" (list "nodebaton-trusted")) }}
rules:
  # To delete the old jobs that nodebaton made itself.
  - {apiGroups: [nodebaton.io], resources: [fencejobs], verbs: [delete]}
---
# Node Health Check gathers the roles with this label into its own. Without it, nobody has this one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "nodebaton.metadata" (dict "root" . "name" "nodebaton-remediation" "labels" (dict "rbac.ext-remediation/aggregate-to-ext-remediation" "true")) }}
rules:
  - {apiGroups: [nodebaton.io], resources: [fencejobtemplates], verbs: [get, list, watch]}
  - {apiGroups: [nodebaton.io], resources: [fencejobs], verbs: [get, list, watch, create, update, patch, delete]}
{{ include "nodebaton.policy" (dict "root" . "name" "nodebaton-fence-jobs") }}
# The API server itself vouches for the names in a job, so no webhook stands in the way of a fence.
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [nodebaton.io], apiVersions: ["*"], resources: [fencejobs], operations: [CREATE, UPDATE]}
  variables:
    - name: confirms
      expression: has(object.spec.confirmedOff) && (oldObject == null || !has(oldObject.spec.confirmedOff))
    - name: vouches
      expression: has(object.spec.vouchedBy) && oldObject == null
    - name: requester
      expression: object.metadata.?annotations[?'nodebaton.io/requested-by'].orValue('')
  validations:
    - expression: "!variables.confirms || object.spec.confirmedOff.by == request.userInfo.username"
      message: spec.confirmedOff.by must be your own name, as `kubectl auth whoami` shows it
      reason: Forbidden
    - expression: "!variables.vouches || object.spec.vouchedBy == request.userInfo.username"
      message: spec.vouchedBy must be your own name, as `kubectl auth whoami` shows it
      reason: Forbidden
    # A wrong word costs data, which the right to switch a node off does not.
    - expression: >-
        !(variables.confirms || variables.vouches) ||
        authorizer.group('nodebaton.io').resource('fencejobs').namespace(request.namespace).check('confirm').allowed()
      message: confirming that a node is off, or vouching for its devices, takes the verb `confirm` on fencejobs; add it to one of your roles
      reason: Forbidden
    - expression: >-
        oldObject == null ? variables.requester in ['', request.userInfo.username] :
        variables.requester == oldObject.metadata.?annotations[?'nodebaton.io/requested-by'].orValue('')
      message: the annotation nodebaton.io/requested-by must be the name of the job's creator, and cannot be changed
      reason: Forbidden
