# What Node Health Check has of its own that bears on a remediator: a kind to own the jobs, and a role
# that is empty until Kubernetes fills it from those with the label.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodehealthchecks.remediation.medik8s.io
spec:
  group: remediation.medik8s.io
  scope: Cluster
  names: {kind: NodeHealthCheck, plural: nodehealthchecks}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-healthcheck-controller-manager
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-healthcheck-operator-aggregation
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {rbac.ext-remediation/aggregate-to-ext-remediation: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-healthcheck-operator-aggregation
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-healthcheck-operator-aggregation}
subjects:
  - {kind: ServiceAccount, name: node-healthcheck-controller-manager, namespace: NAMESPACE}
