# FAR's kind, with no controller behind it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fenceagentsremediationtemplates.fence-agents-remediation.medik8s.io
spec:
  group: fence-agents-remediation.medik8s.io
  scope: Namespaced
  names: {kind: FenceAgentsRemediationTemplate, plural: fenceagentsremediationtemplates}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
