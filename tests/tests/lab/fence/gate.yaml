apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: fence-gate}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [nodebaton.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [fencejobs, fencejobs/status]}
  variables:
    - {name: step, expression: "object.metadata.?annotations[?'test.example/hold-at'].orValue('nothing')"}
  validations:
    - expression: >-
        variables.step != 'admission' && (oldObject == null
        || oldObject.?status.?reason.orValue('') != variables.step || object.status.reason == variables.step)
      messageExpression: "'held at ' + variables.step"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: fence-gate}
spec: {policyName: fence-gate, validationActions: [Deny]}
