{{- /* When a node fails, workloads' operators fill the queue that service accounts share. */ -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "nodebaton.metadata" (dict "root" . "name" "nodebaton-trusted") }}
spec:
  # After Kubernetes' own components, and before its schema for all service accounts, at 9000.
  matchingPrecedence: 1000
  priorityLevelConfiguration: {name: workload-high}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: nodebaton-trusted, namespace: {{ quote .Release.Namespace }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
