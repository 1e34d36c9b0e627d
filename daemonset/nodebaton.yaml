# Written by scripts/generate. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: nodebaton
  labels:
    # The agent needs the host's network and a hostPath.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fencepolicies.nodebaton.io
spec:
  group: nodebaton.io
  names:
    categories:
    - nodebaton
    kind: FencePolicy
    plural: fencepolicies
    singular: fencepolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .spec.levels[0].devices[0].agent
      name: Agent
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Says how to switch nodes off and on. It belongs in the agents' namespace,
          beside its Secrets.
        properties:
          spec:
            description: Which nodes the policy covers, and the device that switches them.
            properties:
              action:
                default: Reboot
                description: Reboot or PowerOff, for jobs that do not say.
                enum:
                - Reboot
                - PowerOff
                type: string
              automatic:
                description: Not supported by this release.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - message: >-
                    this release does not fence automatically; remove `automatic` and create a
                    FenceJob to fence a node
                  rule: "false"
              levels:
                description: The ways to switch a node. This release takes exactly one.
                items:
                  description: Devices that together cut a node's power.
                  properties:
                    devices:
                      description: This release takes exactly one.
                      items:
                        description: A fence agent and its parameters.
                        properties:
                          agent:
                            description: The fence agent, such as fence_ipmilan.
                            maxLength: 64
                            type: string
                            x-kubernetes-validations:
                            - message: >-
                                must be a fence agent's name with no directory, such as fence_ipmilan;
                                `nodebaton fence agents` lists them
                              rule: self.matches('^fence_[A-Za-z0-9_-]+$')
                          attempts:
                            description: "How often each of status, off and on is tried. Default: 3."
                            format: int32
                            maximum: 10.0
                            minimum: 1.0
                            nullable: true
                            type: integer
                          name:
                            description: What statuses and logs call the device.
                            maxLength: 63
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            type: string
                          nodes:
                            additionalProperties:
                              description: Parameters for a fence agent.
                              properties:
                                parameters:
                                  additionalProperties:
                                    maxLength: 4096
                                    type: string
                                  description: By the names that `nodebaton fence agents AGENT` shows. Put numbers in quotes.
                                  maxProperties: 64
                                  type: object
                                secretName:
                                  description: >-
                                    A Secret in the policy's namespace. Each key is a parameter, and overrides
                                    `parameters`.
                                  maxLength: 253
                                  nullable: true
                                  pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                                  type: string
                              type: object
                            description: >-
                              The nodes that the device switches, by name. Their settings override the shared
                              ones.
                            maxProperties: 5000
                            type: object
                            x-kubernetes-validations:
                            - message: list each node that the device switches, with the parameters that single it out
                              rule: size(self) > 0
                          parameters:
                            additionalProperties:
                              maxLength: 4096
                              type: string
                            description: By the names that `nodebaton fence agents AGENT` shows. Put numbers in quotes.
                            maxProperties: 64
                            type: object
                          secretName:
                            description: >-
                              A Secret in the policy's namespace. Each key is a parameter, and overrides
                              `parameters`.
                            maxLength: 253
                            nullable: true
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            type: string
                          timeout:
                            description: "How long one run of the agent may take. Default: 60s."
                            maxLength: 32
                            type: string
                            x-kubernetes-validations:
                            - message: must be from 1s to 10m, in whole numbers with units, as in 30s or 1m30s
                              rule: >-
                                self != '' &&
                                self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                                duration('10m')
                        required:
                        - agent
                        - name
                        - nodes
                        type: object
                      maxItems: 8
                      type: array
                      x-kubernetes-validations:
                      - message: >-
                          this release takes exactly one device; use one that cuts all of a node's power,
                          such as its BMC
                        rule: size(self) == 1
                  required:
                  - devices
                  type: object
                maxItems: 9
                type: array
                x-kubernetes-validations:
                - message: this release takes exactly one level; it has no fallback to further levels
                  rule: size(self) == 1
              nodeSelector:
                default: {}
                description: "The policy covers the Nodes that this selects and its device lists. Default: every Node."
                properties:
                  matchExpressions:
                    description: Requirements that a Node must meet.
                    items:
                      description: A requirement on one label.
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            maxLength: 63
                            type: string
                          maxItems: 5000
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values; Exists and DoesNotExist take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 32
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: Labels that a Node must have.
                    maxProperties: 32
                    type: object
                type: object
            required:
            - levels
            type: object
        required:
        - spec
        title: FencePolicy
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fencejobs.nodebaton.io
spec:
  group: nodebaton.io
  names:
    categories:
    - nodebaton
    kind: FenceJob
    plural: fencejobs
    singular: fencejob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.nodeName
      name: Node
      type: string
    - jsonPath: .status.action
      name: Action
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.reason
      name: Reason
      type: string
    - jsonPath: .status.executor
      name: Executor
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          An order to power a node off and free its pods. Deleting it cancels it. It
          belongs in the agents' namespace.
        properties:
          spec:
            default: {}
            description: Which node to fence, and how. It cannot be changed.
            properties:
              action:
                description: "Reboot or PowerOff. Default: the policy's action."
                enum:
                - Reboot
                - PowerOff
                - null
                nullable: true
                type: string
              deadline:
                description: "The time from the job's creation by which the node must be proved off. Default: 5m."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                  rule: >-
                    self != '' &&
                    self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                    duration('24h')
              nodeName:
                description: "The Node to fence. Default: the job's name."
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
            type: object
            x-kubernetes-validations:
            - message: >-
                a FenceJob's spec cannot be changed; delete the job, which cancels it, and
                create another
              rule: self == oldSelf
          status:
            description: How a fence job stands.
            nullable: true
            properties:
              action:
                description: The job's action, or else the policy's.
                enum:
                - Reboot
                - PowerOff
                - null
                nullable: true
                type: string
              attempts:
                description: Runs of fence agents, oldest first. A power action is stored before it starts.
                items:
                  description: One run of a fence agent.
                  properties:
                    action:
                      description: status, off or on.
                      type: string
                    device:
                      description: The device's name in the policy.
                      type: string
                    executor:
                      description: The node that ran it.
                      type: string
                    message:
                      description: What went wrong, with secrets removed.
                      maxLength: 512
                      nullable: true
                      type: string
                    result:
                      description: >-
                        On, Off, Done, Failed, TimedOut, Interrupted or NotStarted. Absent while it
                        runs.
                      nullable: true
                      type: string
                    startedAt:
                      description: When it started.
                      format: date-time
                      type: string
                  required:
                  - action
                  - device
                  - executor
                  - startedAt
                  type: object
                maxItems: 64
                type: array
              bootID:
                description: The node's boot id at the first power-off.
                nullable: true
                type: string
              claim:
                description: The executor's claim. It changes at each takeover.
                nullable: true
                type: string
              conditions:
                default: []
                description: >-
                  PoweredOff, PodsReleased and Succeeded. Each is Unknown until it is met or the
                  job ends.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                maxItems: 8
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              devices:
                description: What each device has said.
                items:
                  description: What one device has said during a job.
                  properties:
                    name:
                      description: The device's name in the policy.
                      type: string
                    seenOff:
                      description: Whether it has said "off". From then on it is never switched off again.
                      type: boolean
                    wasOn:
                      description: >-
                        Whether it was on before the job. One that was off is neither switched off nor
                        on.
                      type: boolean
                  required:
                  - name
                  - seenOff
                  - wasOn
                  type: object
                maxItems: 32
                type: array
              ending:
                description: How the job will end, while power and taints are still being put right.
                nullable: true
                properties:
                  message:
                    description: The final message.
                    maxLength: 1024
                    type: string
                  phase:
                    description: The final phase.
                    type: string
                  reason:
                    description: The final reason.
                    type: string
                required:
                - message
                - phase
                - reason
                type: object
              executor:
                description: The node whose agent runs the job, or ran it last.
                nullable: true
                type: string
              finishedAt:
                description: When the job ended.
                format: date-time
                nullable: true
                type: string
              id:
                default: ""
                description: The `id` field of this job's log lines.
                type: string
              message:
                default: ""
                description: The reason in words.
                maxLength: 1024
                type: string
              nodeName:
                default: ""
                description: The Node to fence.
                type: string
              nodeUID:
                description: That Node's UID. Another Node of the same name is never touched.
                nullable: true
                type: string
              phase:
                default: Pending
                description: Pending, Running, Succeeded, Failed, TimedOut or Cancelled.
                type: string
              policy:
                description: The FencePolicy that covers the Node.
                nullable: true
                type: string
              proof:
                description: Present while the node is proved off.
                nullable: true
                properties:
                  bootID:
                    description: The boot that was ended.
                    type: string
                  leaseRenewedAt:
                    description: The last renewal of the node's Lease, by the node's clock.
                    format: date-time
                    nullable: true
                    type: string
                required:
                - bootID
                type: object
              provedAt:
                description: When the node was first proved off. The deadline no longer applies from then on.
                format: date-time
                nullable: true
                type: string
              reason:
                default: Unknown
                description: What the job is doing, what holds it back, or why it ended.
                type: string
              releasedAt:
                description: When the node's pods were gone.
                format: date-time
                nullable: true
                type: string
              signsOfLife:
                description: How often the node renewed its Lease after a device had said "off".
                format: int32
                nullable: true
                type: integer
              startedAt:
                description: When the first executor began.
                format: date-time
                nullable: true
                type: string
            type: object
        title: FenceJob
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodebaton-trusted
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
    app.kubernetes.io/component: trusted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodebaton-agent
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
    app.kubernetes.io/component: agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-agent
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # To follow its own Node and annotate it.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # To order the hand-offs of its node's pods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-trusted
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # To release a fenced node's pods, and to wait for their volumes.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodebaton-agent
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodebaton-agent}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
  - {kind: ServiceAccount, name: nodebaton-agent, namespace: "nodebaton"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodebaton-trusted
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodebaton-trusted}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodebaton-heartbeats
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # A later heartbeat voids the proof that a node is off.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodebaton-trusted
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  - {apiGroups: [nodebaton.io], resources: [fencepolicies], verbs: [get, list]}
  - {apiGroups: [nodebaton.io], resources: [fencejobs], verbs: [get, list, watch, patch]}
  - {apiGroups: [nodebaton.io], resources: [fencejobs/status], verbs: [update]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  # The leader's Lease and the ledger of admitted jobs. RBAC cannot limit `create` by name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [nodebaton-leader], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [nodebaton-ledger], verbs: [get, list, watch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodebaton-heartbeats
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodebaton-heartbeats}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodebaton-trusted
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodebaton-trusted}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodebaton-trusted
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
    app.kubernetes.io/component: trusted
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodebaton
      app.kubernetes.io/component: trusted
  # The agent is handed over like any daemon, so a release that does not work goes back to the old pod.
  minReadySeconds: 30
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodebaton
        app.kubernetes.io/component: trusted
    spec:
      serviceAccountName: nodebaton-trusted
      priorityClassName: "system-node-critical"
      # The agent must work while the CNI and cluster DNS are down.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: "node-role.kubernetes.io/control-plane"
                    operator: Exists
      containers:
        # No port is declared: it would become a hostPort, and keep the next agent Pending.
        - name: agent
          image: "localhost/nodebaton-fence:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - /usr/local/bin/nodebaton-shim
            - run
            - --dir=/run/nodebaton/nodebaton/nodebaton
            - --unit=agent
            - --ready=http://127.0.0.1:9847/readyz
            - --live=http://127.0.0.1:9847/healthz
            - --check-interval=10s
            - --check-timeout=5s
            - --check-failures=6
            - --stop-timeout=15s
            - --log-format=text
            - --
            - /usr/local/bin/nodebaton
          args:
            - agent
            - --listen=0.0.0.0:9847
            - --log-format=text
            - --log-level=info
            - --trusted
          env:
            - name: NODEBATON_ID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NODEBATON_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODEBATON_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          # The shim answers, since the port may be the other pod's.
          readinessProbe:
            exec: {command: [/usr/local/bin/nodebaton-shim, probe, ready, --dir=/run/nodebaton/nodebaton/nodebaton, --unit=agent]}
            periodSeconds: 5
            failureThreshold: 1
            timeoutSeconds: 6
          livenessProbe:
            exec: {command: [/usr/local/bin/nodebaton-shim, probe, live, --dir=/run/nodebaton/nodebaton/nodebaton, --unit=agent]}
            periodSeconds: 30
            timeoutSeconds: 6
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: locks, mountPath: /run/nodebaton}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: locks
          hostPath: {path: /run/nodebaton, type: DirectoryOrCreate}
        # Some fence agents keep cookies or keys in temporary files, which should not reach a disk.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodebaton-agent
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodebaton
      app.kubernetes.io/component: agent
  # The agent is handed over like any daemon, so a release that does not work goes back to the old pod.
  minReadySeconds: 30
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodebaton
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: nodebaton-agent
      priorityClassName: "system-node-critical"
      # The agent must work while the CNI and cluster DNS are down.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: "node-role.kubernetes.io/control-plane"
                    operator: DoesNotExist
      containers:
        # No port is declared: it would become a hostPort, and keep the next agent Pending.
        - name: agent
          image: "localhost/nodebaton:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - /usr/local/bin/nodebaton-shim
            - run
            - --dir=/run/nodebaton/nodebaton/nodebaton
            - --unit=agent
            - --ready=http://127.0.0.1:9847/readyz
            - --live=http://127.0.0.1:9847/healthz
            - --check-interval=10s
            - --check-timeout=5s
            - --check-failures=6
            - --stop-timeout=15s
            - --log-format=text
            - --
            - /usr/local/bin/nodebaton
          args:
            - agent
            - --listen=0.0.0.0:9847
            - --log-format=text
            - --log-level=info
          env:
            - name: NODEBATON_ID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NODEBATON_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODEBATON_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          # The shim answers, since the port may be the other pod's.
          readinessProbe:
            exec: {command: [/usr/local/bin/nodebaton-shim, probe, ready, --dir=/run/nodebaton/nodebaton/nodebaton, --unit=agent]}
            periodSeconds: 5
            failureThreshold: 1
            timeoutSeconds: 6
          livenessProbe:
            exec: {command: [/usr/local/bin/nodebaton-shim, probe, live, --dir=/run/nodebaton/nodebaton/nodebaton, --unit=agent]}
            periodSeconds: 30
            timeoutSeconds: 6
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: locks, mountPath: /run/nodebaton}
      volumes:
        - name: locks
          hostPath: {path: /run/nodebaton, type: DirectoryOrCreate}
