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
    - jsonPath: .status.conditions[?(@.type=='DevicesHealthy')].reason
      name: Devices
      type: string
    - jsonPath: .status.conditions[?(@.type=='DevicesVerified')].reason
      name: Identity
      type: string
    - jsonPath: .status.conditions[?(@.type=='AutomaticFencing')].reason
      name: Automatic
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .metadata.resourceVersion
      name: Version
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A FencePolicy says how to switch nodes off and on. It belongs in the agents'
          namespace, beside its Secrets.
        properties:
          spec:
            description: Which nodes the policy covers, and the device that switches them.
            properties:
              action:
                default: Reboot
                description: Whether a job reboots the node or leaves it off, unless the job says otherwise.
                enum:
                - Reboot
                - PowerOff
                type: string
              automatic:
                description: "Fences failed nodes automatically. Write `{}` to take the defaults. Default: off."
                nullable: true
                properties:
                  dryRun:
                    description: "Creates no jobs, and lists the nodes that would be fenced in status.heldBack. Default: false."
                    nullable: true
                    type: boolean
                  fastPath:
                    description: "Fences a node at once if it misses three heartbeats or one Lease renewal and its devices report that it is off. Default: true."
                    nullable: true
                    type: boolean
                  fenceCordoned:
                    description: "Also fences nodes that somebody has cordoned. Default: false."
                    nullable: true
                    type: boolean
                  fenceOverdue:
                    description: "Also fences a drained node that is still unhealthy after its maintenance should have ended. Default: false."
                    nullable: true
                    type: boolean
                  silentFor:
                    description: "Fences a node that still has power and is Ready once its heartbeats, Lease and kubelet have all been silent this long. Default: never."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                  unhealthyFor:
                    description: "How long a node's Ready condition must be False or Unknown before it is fenced. Default: 60s."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                type: object
              checks:
                description: >-
                  Regular status checks, which find a wrong address or password early. The
                  defaults apply if you leave it out.
                nullable: true
                properties:
                  enabled:
                    description: "Turns the checks on. Without them, the fast path cannot use a device until you run `nodebaton fence check`. Default: true."
                    nullable: true
                    type: boolean
                  interval:
                    description: "The time between checks of a working device, plus up to 20% of jitter. Default: 10m."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                type: object
              guards:
                description: >-
                  Limits that hold back automatic jobs, and in part those of Node Health Check.
                  The defaults apply if you leave it out.
                nullable: true
                properties:
                  apiGrace:
                    description: "How long the API server must have answered steadily before a running node is fenced. Default: 30s."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                  bootTime:
                    description: "How long a node has to become Ready after a fence, after it joined, or after a power cut of the whole cluster. Default: 15m."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                  maxConcurrent:
                    description: "A job waits while this many are active in the cluster. Jobs of the fast path count only each other. Default: 2."
                    format: int32
                    maximum: 16.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  maxReboots:
                    description: "How many times one node may be switched off within rebootWindow. Default: 3."
                    format: int32
                    maximum: 20.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  maxUnhealthy:
                    description: "Fencing stops while more than this number or percentage of the policy's or the cluster's nodes are unhealthy, silent or being fenced. Fenced nodes do not count, and one unhealthy node is always allowed. Default: 49%."
                    maxLength: 8
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a number of nodes from 1 to 5000, or a share from 1% to 100%
                      rule: "type(self) == int ? self >= 1 && self <= 5000 : self.matches('^([1-9][0-9]?|100)%$')"
                  paused:
                    description: "Holds back every job except those made by hand. Default: false."
                    nullable: true
                    type: boolean
                  protectControlPlane:
                    description: "Fences only one control-plane node at a time, and none that the quorum needs. Turn it off only if the labelled nodes do not run the control plane. Default: true."
                    nullable: true
                    type: boolean
                  rebootWindow:
                    description: "The period over which maxReboots counts. Default: 6h."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                  stormCooldown:
                    description: "How long running nodes stay protected after maxUnhealthy was last exceeded. Default: 30s."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('24h')
                type: object
              levels:
                description: >-
                  The ways to switch a node off, which are tried in order. A policy has at most
                  16 devices in all.
                items:
                  description: Devices that together cut a node's power.
                  properties:
                    devices:
                      description: >-
                        The devices that together cut a node's power, such as two outlets. All are
                        switched off before any is switched on.
                      items:
                        description: A fence agent and its parameters, or each node's own watchdog.
                        properties:
                          agent:
                            default: ""
                            description: The fence agent, such as fence_ipmilan. Set either this or watchdog.
                            maxLength: 64
                            type: string
                            x-kubernetes-validations:
                            - message: >-
                                must be a fence agent's name with no directory, such as fence_ipmilan;
                                `nodebaton fence agents` lists them
                              rule: self == '' || self.matches('^fence_[A-Za-z0-9_-]+$')
                          attempts:
                            description: "How many times each of status, off and on is tried. Default: 3."
                            format: int32
                            maximum: 10.0
                            minimum: 1.0
                            nullable: true
                            type: integer
                          interval:
                            description: "The pause after a failed attempt. After a failed switch it is at least 5s. Default: 2s."
                            maxLength: 32
                            type: string
                            x-kubernetes-validations:
                            - message: must be from 0s to 5m, in whole numbers with units, as in 30s or 1m30s
                              rule: >-
                                self != '' &&
                                self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('0s') && duration(self) <= duration('5m')
                          name:
                            description: The device's name in statuses and logs. It must be unique in the policy.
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
                                  description: >-
                                    The fence agent's parameters, which `nodebaton fence agents AGENT` lists. Put
                                    numbers in quotes. `{{.NodeName}}` stands for the node's name.
                                  maxProperties: 64
                                  type: object
                                secretName:
                                  description: >-
                                    A Secret in the policy's namespace whose keys are parameters, which override
                                    `parameters`. Its name may contain `{{.NodeName}}`, but its values are taken
                                    literally.
                                  maxLength: 253
                                  nullable: true
                                  pattern: ^([a-z0-9]|\{\{ *\.NodeName *\}\})([-.]*([a-z0-9]|\{\{ *\.NodeName *\}\}))*$
                                  type: string
                              type: object
                            description: "The nodes that the device switches, by name. Their settings override the device's. Default: every selected node."
                            maxProperties: 5000
                            type: object
                            x-kubernetes-validations:
                            - message: >-
                                list each node that the device switches, with the parameters that single it
                                out, or leave `nodes` out and use {{.NodeName}} in a parameter
                              rule: size(self) > 0
                          parameters:
                            additionalProperties:
                              maxLength: 4096
                              type: string
                            description: >-
                              The fence agent's parameters, which `nodebaton fence agents AGENT` lists. Put
                              numbers in quotes. `{{.NodeName}}` stands for the node's name.
                            maxProperties: 64
                            type: object
                          runOn:
                            description: "Where the fence agent runs. Default: in a trusted agent's pod."
                            properties:
                              executor:
                                description: Runs it on the external executor of this name, a host outside the cluster.
                                maxLength: 40
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                                type: string
                              image:
                                description: >-
                                  Runs it in a Kubernetes Job with this image, which the chart's
                                  fence.jobs.images must list.
                                maxLength: 512
                                pattern: ^[A-Za-z0-9][A-Za-z0-9._:/@-]*$
                                type: string
                            type: object
                            x-kubernetes-validations:
                            - message: give either image or executor, or leave runOn out
                              rule: has(self.image) != has(self.executor)
                          secretName:
                            description: >-
                              A Secret in the policy's namespace whose keys are parameters, which override
                              `parameters`. Its name may contain `{{.NodeName}}`, but its values are taken
                              literally.
                            maxLength: 253
                            nullable: true
                            pattern: ^([a-z0-9]|\{\{ *\.NodeName *\}\})([-.]*([a-z0-9]|\{\{ *\.NodeName *\}\}))*$
                            type: string
                          timeout:
                            description: "How long one run of the fence agent may take. Default: 60s."
                            maxLength: 32
                            type: string
                            x-kubernetes-validations:
                            - message: must be from 1s to 10m, in whole numbers with units, as in 30s or 1m30s
                              rule: >-
                                self != '' &&
                                self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                                duration('10m')
                          watchdog:
                            description: >-
                              Set this to `{}` to use each node's own watchdog. It needs the chart's
                              watchdog.enabled and a level of its own, and takes no runOn, timeout, parameters or
                              secretName.
                            nullable: true
                            type: object
                        required:
                        - name
                        type: object
                        x-kubernetes-validations:
                        - message: "give either agent, such as fence_ipmilan, or `watchdog: {}`"
                          rule: (self.agent != '') != has(self.watchdog)
                        - message: >-
                            a watchdog takes no runOn, parameters, secretName or timeout; the chart's
                            watchdog.device names the device
                          rule: "!has(self.watchdog) || !(has(self.runOn) || has(self.parameters) || has(self.secretName) || has(self.timeout))"
                      maxItems: 8
                      minItems: 1
                      type: array
                  required:
                  - devices
                  type: object
                  x-kubernetes-validations:
                  - message: a watchdog resets its node by itself; give it a level of its own
                    rule: size(self.devices) == 1 || self.devices.all(d, !has(d.watchdog))
                maxItems: 9
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: two devices have the same name; give each its own, also in different levels
                  rule: >-
                    self.all(l, l.devices.all(d, self.map(m, size(m.devices.filter(e, e.name ==
                    d.name))).sum() == 1))
                - message: a policy takes at most 16 devices; split it by nodeSelector
                  rule: self.map(l, size(l.devices)).sum() <= 16
              nodeSelector:
                default: {}
                description: "Selects the policy's nodes by label. A node must also be covered by a level's devices. Default: every node."
                properties:
                  matchExpressions:
                    description: Requirements that an object must meet.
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
                    description: Labels that an object must have.
                    maxProperties: 32
                    type: object
                type: object
            required:
            - levels
            type: object
          status:
            description: What the agents have found. It is written only when it changes.
            nullable: true
            properties:
              checkers:
                description: >-
                  The nodes that check devices. The first is the leader's, which checks them all.
                  Up to two peers check the leader's own devices and those that fail.
                items:
                  type: string
                maxItems: 3
                type: array
              checks:
                description: At most 256 results of device checks, with problems first.
                items:
                  description: What one agent found when it asked one device about one node.
                  properties:
                    checker:
                      description: The node that asked.
                      type: string
                    device:
                      description: The device's name in the policy.
                      type: string
                    identity:
                      default: Unverified
                      description: Verified, Unverified or Mismatch.
                      type: string
                    message:
                      description: What went wrong, or why the device is not verified, with secrets removed.
                      nullable: true
                      type: string
                    millis:
                      description: How long the fence agent took that time.
                      format: int32
                      type: integer
                    node:
                      description: The node that the device switches.
                      type: string
                    result:
                      description: On, Off, OffWhileAlive, Failed or Invalid.
                      type: string
                    since:
                      description: When this result was first found, or last asked for.
                      format: date-time
                      type: string
                  required:
                  - checker
                  - device
                  - millis
                  - node
                  - result
                  - since
                  type: object
                maxItems: 256
                type: array
              conditions:
                description: >-
                  The conditions DevicesHealthy, DevicesVerified and AutomaticFencing. The last
                  one's reason says why automatic fencing is off or has stopped.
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
              heldBack:
                description: The first 32 nodes whose automatic fence is held back, each with the reason.
                items:
                  description: A node that a guard keeps from being fenced.
                  properties:
                    message:
                      description: The reason in words.
                      type: string
                    node:
                      description: Its name.
                      type: string
                    reason:
                      description: The guard.
                      type: string
                  required:
                  - message
                  - node
                  - reason
                  type: object
                maxItems: 32
                type: array
              identities:
                description: >-
                  The agents' record of which devices are verified. It has room for 20,000
                  verified pairs of node and device, and 256 mismatches.
                properties:
                  byJob:
                    description: Those that a power cycle or an administrator has verified.
                    type: string
                  byUuid:
                    description: The devices that report their Node's system UUID.
                    type: string
                  mismatches:
                    description: Those that were found to be another machine's.
                    items:
                      description: A device that is another machine's.
                      properties:
                        cause:
                          description: Uuid, OffWhileAlive or Job.
                          type: string
                        key:
                          description: The device's digest.
                          type: string
                        message:
                          description: What was seen, and what to mend.
                          type: string
                      required:
                      - cause
                      - key
                      - message
                      type: object
                    maxItems: 256
                    type: array
                  powerCycles:
                    description: Those that are verified if their node reports a new boot id in time.
                    items:
                      description: A power cycle whose node has yet to boot.
                      properties:
                        at:
                          description: When the power was on again.
                          format: date-time
                          type: string
                        bootID:
                          description: Its boot id before the power cycle.
                          type: string
                        key:
                          description: The device's digest.
                          type: string
                        node:
                          description: The Node.
                          type: string
                      required:
                      - at
                      - bootID
                      - key
                      - node
                      type: object
                    maxItems: 64
                    type: array
                type: object
              probeRequest:
                description: >-
                  The last value of the annotation nodebaton.io/probe-requested that has been
                  served. It is set once every device has been checked.
                nullable: true
                type: string
              summary:
                description: Counts of the leader's device checks.
                nullable: true
                properties:
                  checked:
                    description: Those with a result.
                    format: int32
                    type: integer
                  failing:
                    description: Those whose result is a problem.
                    format: int32
                    type: integer
                  mismatched:
                    default: 0
                    description: Those that are known to be another machine's.
                    format: int32
                    type: integer
                  seenOn:
                    description: Those that the fast path can use.
                    format: int32
                    type: integer
                  total:
                    description: All of them.
                    format: int32
                    type: integer
                  verified:
                    default: 0
                    description: Those that are verified to be their node's.
                    format: int32
                    type: integer
                required:
                - checked
                - failing
                - seenOn
                - total
                type: object
            type: object
        required:
        - spec
        title: FencePolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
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
    - jsonPath: .status.power
      name: Power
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
          A FenceJob is an order to power a node off and free its pods. Deleting it
          cancels the fence. It belongs in the agents' namespace.
        properties:
          spec:
            default: {}
            description: >-
              Which node to fence, and how. It cannot be changed, except that `confirmedOff`
              may be added.
            properties:
              action:
                description: "Whether to reboot the node or leave it off. Default: the policy's action."
                enum:
                - Reboot
                - PowerOff
                - null
                nullable: true
                type: string
              confirmedOff:
                description: >-
                  An administrator's statement that the node is off, which replaces proof from a
                  device. `nodebaton fence confirm` writes it.
                nullable: true
                properties:
                  bootID:
                    description: The node's boot id at the time. A new boot voids the confirmation.
                    maxLength: 64
                    nullable: true
                    type: string
                  by:
                    description: >-
                      The user's name, as `kubectl auth whoami` shows it. The API server refuses any
                      other.
                    maxLength: 512
                    minLength: 1
                    type: string
                  leaseRenewedAt:
                    description: The last renewal of the node's Lease. A later one voids the confirmation.
                    format: date-time
                    nullable: true
                    type: string
                required:
                - by
                type: object
              deadline:
                description: "How long after the job's creation the node must be proved off. Slow API requests extend it by up to 30 minutes. Default: 5m."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                  rule: >-
                    self != '' &&
                    self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                    duration('24h')
              level:
                description: "The index in the policy's `levels` of the only level to use. Default: each in turn."
                format: int32
                maximum: 8.0
                minimum: 0.0
                nullable: true
                type: integer
              nodeName:
                description: "The Node to fence. The annotation remediation.medik8s.io/node-name can also give it. Default: the job's name."
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              powerOnIfOff:
                description: "Whether a Reboot also switches on a node that was off before the job. Default: false."
                nullable: true
                type: boolean
              release:
                description: "Switches the node on instead of fencing it. `nodebaton fence release --power-on` writes it. Default: false."
                nullable: true
                type: boolean
              vouchedBy:
                description: >-
                  Records that this user vouches for the node's devices, instead of fencing it.
                  `nodebaton fence verify --vouch` writes it.
                maxLength: 512
                minLength: 1
                nullable: true
                type: string
            type: object
            x-kubernetes-validations:
            - message: >-
                a FenceJob's spec cannot be changed; delete the job, which cancels it, and
                create another
              rule: >-
                has(self.nodeName) == has(oldSelf.nodeName) && (!has(oldSelf.nodeName) ||
                (has(self.nodeName) && self.nodeName == oldSelf.nodeName)) && has(self.action) ==
                has(oldSelf.action) && (!has(oldSelf.action) || (has(self.action) && self.action ==
                oldSelf.action)) && has(self.deadline) == has(oldSelf.deadline) &&
                (!has(oldSelf.deadline) || (has(self.deadline) && self.deadline == oldSelf.deadline)) &&
                has(self.powerOnIfOff) == has(oldSelf.powerOnIfOff) && (!has(oldSelf.powerOnIfOff) ||
                (has(self.powerOnIfOff) && self.powerOnIfOff == oldSelf.powerOnIfOff)) &&
                has(self.release) == has(oldSelf.release) && (!has(oldSelf.release) || (has(self.release)
                && self.release == oldSelf.release)) && has(self.level) == has(oldSelf.level) &&
                (!has(oldSelf.level) || (has(self.level) && self.level == oldSelf.level)) &&
                has(self.vouchedBy) == has(oldSelf.vouchedBy) && (!has(oldSelf.vouchedBy) ||
                (has(self.vouchedBy) && self.vouchedBy == oldSelf.vouchedBy)) &&
                (!has(oldSelf.confirmedOff) || (has(self.confirmedOff) && self.confirmedOff == oldSelf.confirmedOff))
            - message: >-
                a release only switches the node on; remove action, powerOnIfOff and
                confirmedOff
              rule: "!has(self.release) || !self.release || !(has(self.action) || has(self.powerOnIfOff) || has(self.confirmedOff))"
            - message: >-
                a job with vouchedBy switches nothing; remove action, powerOnIfOff,
                confirmedOff and release
              rule: "!has(self.vouchedBy) || !(has(self.action) || has(self.powerOnIfOff) || has(self.confirmedOff) || has(self.release))"
            - message: powerOnIfOff is for a Reboot; remove it, or change action
              rule: "!has(self.powerOnIfOff) || !self.powerOnIfOff || !has(self.action) || self.action == 'Reboot'"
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
                description: >-
                  Up to 64 runs of fence agents, oldest first. A power action is stored before it
                  starts.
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
              bootVerifies:
                description: Whether a new boot of the node verifies the device that was switched.
                nullable: true
                type: boolean
              claim:
                description: The executor's claim on the job. It changes at each takeover.
                nullable: true
                type: string
              conditions:
                default: []
                description: >-
                  The conditions PoweredOff, PodsReleased, Succeeded and Processing. The first
                  three are Unknown until they are met or the job ends.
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
              confirmedBy:
                description: The administrator who confirmed that the node is off.
                nullable: true
                type: string
              devices:
                description: What each device has reported.
                items:
                  description: What one device has said during a job.
                  properties:
                    identity:
                      description: >-
                        Verified or Unverified, as it was when it first answered; Mismatch if this job
                        showed that.
                      nullable: true
                      type: string
                    key:
                      description: A digest of the Node and the device's address at that time.
                      nullable: true
                      type: string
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
                description: >-
                  How the job will end. It is set while power and taints are still being put
                  right.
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
              evidence:
                description: >-
                  The leader's evidence that the node is dead. With it, a device that reports
                  "off" is proof at once.
                nullable: true
                properties:
                  bootID:
                    description: The boot that the node was in.
                    type: string
                  devices:
                    description: The devices of one level. Each is verified, and said off.
                    items:
                      description: A verified device that told the leader that its node is off.
                      properties:
                        name:
                          description: The device's name in the policy.
                          type: string
                        revision:
                          description: >-
                            The versions of the policy and the Secrets at that time. An edit may point it
                            at another machine.
                          type: string
                      required:
                      - name
                      - revision
                      type: object
                    maxItems: 8
                    type: array
                  leaseRenewedAt:
                    description: The last renewal of the node's Lease, by the node's clock.
                    format: date-time
                    type: string
                required:
                - bootID
                - devices
                - leaseRenewedAt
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
              level:
                description: >-
                  The index in the policy's `levels` of the level in use, once the job has gone
                  past the first.
                format: int32
                nullable: true
                type: integer
              lostEmptyDirs:
                description: The released pods whose emptyDir data is lost, as NAMESPACE/NAME.
                items:
                  type: string
                maxItems: 110
                type: array
              lostPods:
                description: The released pods that no controller will replace, as NAMESPACE/NAME.
                items:
                  type: string
                maxItems: 110
                type: array
              message:
                default: ""
                description: The reason in words.
                maxLength: 1024
                type: string
              missedHeartbeats:
                description: >-
                  The node's last signs of life, if its heartbeats had stopped. While they stay
                  the same, a verified device that reports "off" is proof at once.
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
              neverSeenOn:
                description: >-
                  Devices that reported "off" while the node was alive. Such a device may be
                  another machine's, so its level fails if it is found off.
                items:
                  type: string
                maxItems: 32
                type: array
              nodeName:
                default: ""
                description: The Node to fence.
                type: string
              nodeUID:
                description: The Node's UID. Another Node of the same name is never touched.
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
              power:
                description: "What the job did to the power, once it has ended: Untouched, FoundOff, SwitchedOff, Cycled, SwitchedOn or Unknown."
                nullable: true
                type: string
              powerOnIfOff:
                description: Whether the job asks for a node that was already off to be switched on.
                nullable: true
                type: boolean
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
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fencejobtemplates.nodebaton.io
spec:
  group: nodebaton.io
  names:
    categories:
    - nodebaton
    kind: FenceJobTemplate
    plural: fencejobtemplates
    singular: fencejobtemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.template.spec.action
      name: Action
      type: string
    - jsonPath: .spec.template.spec.deadline
      name: Deadline
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A FenceJobTemplate describes the FenceJobs that Node Health Check creates. It
          belongs in the agents' namespace.
        properties:
          spec:
            description: The jobs that Node Health Check makes.
            properties:
              template:
                default:
                  spec: {}
                description: >-
                  The FenceJob to create. Node Health Check rejects a template that lacks this
                  field.
                properties:
                  spec:
                    default: {}
                    description: The job's spec.
                    properties:
                      action:
                        description: "Whether to reboot the node or leave it off. Default: the policy's action."
                        enum:
                        - Reboot
                        - PowerOff
                        - null
                        nullable: true
                        type: string
                      deadline:
                        description: "How long after a job's creation the node must be proved off. Default: 5m."
                        maxLength: 32
                        type: string
                        x-kubernetes-validations:
                        - message: must be from 1s to 24h, in whole numbers with units, as in 30s or 1m30s
                          rule: >-
                            self != '' &&
                            self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                            duration('24h')
                      powerOnIfOff:
                        description: "Whether a Reboot also switches on a node that was off before the job. Default: false."
                        nullable: true
                        type: boolean
                    type: object
                    x-kubernetes-validations:
                    - message: powerOnIfOff is for a Reboot; remove it, or change action
                      rule: "!has(self.powerOnIfOff) || !self.powerOnIfOff || !has(self.action) || self.action == 'Reboot'"
                type: object
            type: object
        required:
        - spec
        title: FenceJobTemplate
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodemaintenances.nodebaton.io
spec:
  group: nodebaton.io
  names:
    categories:
    - nodebaton
    kind: NodeMaintenance
    plural: nodemaintenances
    singular: nodemaintenance
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeName
      name: Node
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.estimatedDuration
      name: Estimate
      type: string
    - jsonPath: .status.expectedEnd
      name: Expected end
      type: string
    - jsonPath: .status.overdue
      name: Overdue
      type: boolean
    - jsonPath: .spec.reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.requester
      name: Requester
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A NodeMaintenance takes a node out of service and says when it will be back.
          Deleting it ends the maintenance. Several may hold one node.
        properties:
          spec:
            description: Which node, for how long, and how to drain it.
            properties:
              drain:
                default: {}
                description: >-
                  How to drain the node. DaemonSets' pods and static pods always stay. You can
                  change each option at any time.
                properties:
                  deleteEmptyDirData:
                    description: Also evicts pods with emptyDir volumes, whose data is lost.
                    type: boolean
                  detachTimeout:
                    description: "The drain is Failed if a volume is still attached this long after the last pod has left. Default: 5m."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                  force:
                    description: Also evicts pods that no controller will replace.
                    type: boolean
                  gracePeriod:
                    description: "How long each pod gets to stop. Default: the pod's own."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                  holdTimeout:
                    description: "How long after the start a hold.nodebaton.io/ annotation may delay the drain, unless the hold is renewed. Default: 10m."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 0s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('0s') && duration(self) <=
                        duration('8760h')
                  timeout:
                    description: "The drain stops and is Failed if it has not finished this long after the start. Default: no limit."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                  waitForPods:
                    description: Nothing is evicted until the pods with these labels have finished.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: Requirements that an object must meet.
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
                        description: Labels that an object must have.
                        maxProperties: 32
                        type: object
                    type: object
                  waitTimeout:
                    description: "How long after the start the drain waits for waitForPods before it evicts them too. Default: no limit."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                type: object
              endAtNextBoot:
                description: >-
                  Ends the maintenance once somebody else has rebooted the drained node and it is
                  Ready.
                type: boolean
              estimatedDuration:
                description: >-
                  How long the maintenance should take, including the drain, as in 45m. You can
                  change it at any time.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                  rule: >-
                    self != '' &&
                    self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                    duration('8760h')
              ignoreQuorum:
                description: >-
                  Starts even if too few control-plane nodes would be left. A cluster with only
                  one or two needs this.
                type: boolean
              nodeName:
                description: The Node to take out of service. It cannot be changed.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; delete this NodeMaintenance and create another
                  rule: self == oldSelf
              notBefore:
                description: The earliest start, as in 2026-03-02T22:00:00Z.
                format: date-time
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                type: string
              permanent:
                description: >-
                  Says that the node is not coming back. It excludes estimatedDuration, reboot
                  and endAtNextBoot.
                type: boolean
              reason:
                description: Why the node is taken out of service, in at most 256 characters.
                maxLength: 256
                nullable: true
                type: string
              reboot:
                description: >-
                  Reboots the drained node, and ends the maintenance when it is back. It needs
                  the chart's reboots.enabled.
                type: boolean
              rebootTimeout:
                description: "The node counts as lost if it is not back this long after its order to reboot. Default: 30m."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                  rule: >-
                    self != '' &&
                    self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                    duration('8760h')
              requester:
                description: The person or program that asks for the maintenance, in at most 256 characters.
                maxLength: 256
                nullable: true
                type: string
            required:
            - nodeName
            type: object
            x-kubernetes-validations:
            - message: >-
                a node that is not coming back has no estimate; remove permanent or
                estimatedDuration
              rule: "!(has(self.permanent) && self.permanent && has(self.estimatedDuration))"
            - message: set at most one of permanent, reboot and endAtNextBoot
              rule: >-
                size([self.?permanent, self.?reboot, self.?endAtNextBoot].filter(it,
                it.orValue(false))) <= 1
            - message: >-
                it waits for somebody else to reboot the node; end it, and start another with
                reboot
              rule: "!(oldSelf.?endAtNextBoot.orValue(false) && self.?reboot.orValue(false))"
          status:
            description: How a maintenance stands. It is absent until an agent has seen the object.
            nullable: true
            properties:
              blockers:
                description: The first 32 things that block the drain.
                items:
                  description: Something that a drain waits for.
                  properties:
                    kind:
                      description: Pod, PodDisruptionBudget, VolumeAttachment, Lease, Hold or Node.
                      type: string
                    message:
                      description: Why it blocks.
                      type: string
                    name:
                      description: Its name, after its namespace and a slash if it has one.
                      type: string
                  required:
                  - kind
                  - message
                  - name
                  type: object
                type: array
              conditions:
                default: []
                description: The condition Drained, for `kubectl wait`.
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
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              detachingSince:
                description: When the drain began to wait only for volumes.
                format: date-time
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                type: string
              drainedAt:
                description: When the node was first found drained.
                format: date-time
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                type: string
              expectedEnd:
                description: The start plus the estimated duration.
                format: date-time
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                type: string
              message:
                default: ""
                description: The reason in a sentence.
                type: string
              nodeUid:
                description: >-
                  The UID of the Node on which it started. Another Node of the same name is left
                  alone.
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this describes.
                format: int64
                nullable: true
                type: integer
              overdue:
                default: false
                description: Whether the expected end has passed.
                type: boolean
              phase:
                default: Pending
                description: Pending, Draining, Drained, Failed or Completed.
                type: string
              podsRemaining:
                default: 0
                description: The pods that still have to leave.
                format: int32
                type: integer
              podsTotal:
                default: 0
                description: The most pods that had to leave at any time.
                format: int32
                type: integer
              reason:
                default: ""
                description: What the maintenance waits for, in one word.
                type: string
              reboot:
                description: The boot id before the reboot, and when the wait for the reboot began.
                nullable: true
                properties:
                  bootID:
                    description: The node's boot id before the reboot. An order holds for this boot alone.
                    type: string
                  since:
                    description: When the reboot was ordered, or the wait for it began.
                    format: date-time
                    pattern: >-
                      ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                    type: string
                required:
                - bootID
                - since
                type: object
              startedAt:
                description: When it started.
                format: date-time
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                type: string
              staying:
                description: >-
                  The first 32 pods that stay because their controllers put them back despite the
                  cordon.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: NodeMaintenance
        type: object
    selectableFields:
    - jsonPath: .spec.nodeName
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rebootplans.nodebaton.io
spec:
  group: nodebaton.io
  names:
    categories:
    - nodebaton
    kind: RebootPlan
    plural: rebootplans
    singular: rebootplan
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.trigger
      name: Trigger
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.progress
      name: Progress
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A RebootPlan drains and reboots nodes one after another, through
          NodeMaintenances. It needs the chart's reboots.enabled.
        properties:
          spec:
            description: Which nodes to reboot, when, and what holds that back.
            properties:
              blockingPods:
                description: >-
                  A node waits while it has an unfinished pod that one of these label selectors
                  matches.
                items:
                  description: A label selector.
                  properties:
                    matchExpressions:
                      description: Requirements that an object must meet.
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
                      description: Labels that an object must have.
                      maxProperties: 32
                      type: object
                  type: object
                maxItems: 8
                type: array
              concurrency:
                description: "How many nodes may be under way at once, within the chart's maintenance.maxNodes. Default: 1."
                format: int32
                maximum: 100.0
                minimum: 1.0
                nullable: true
                type: integer
              drain:
                default: {}
                description: >-
                  How to drain each node, as in a NodeMaintenance, except that holdTimeout has no
                  limit by default.
                properties:
                  deleteEmptyDirData:
                    description: Also evicts pods with emptyDir volumes, whose data is lost.
                    type: boolean
                  detachTimeout:
                    description: "The drain is Failed if a volume is still attached this long after the last pod has left. Default: 5m."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                  force:
                    description: Also evicts pods that no controller will replace.
                    type: boolean
                  gracePeriod:
                    description: "How long each pod gets to stop. Default: the pod's own."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                  holdTimeout:
                    description: "How long after the start a hold.nodebaton.io/ annotation may delay the drain, unless the hold is renewed. Default: 10m."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 0s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('0s') && duration(self) <=
                        duration('8760h')
                  timeout:
                    description: "The drain stops and is Failed if it has not finished this long after the start. Default: no limit."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                  waitForPods:
                    description: Nothing is evicted until the pods with these labels have finished.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: Requirements that an object must meet.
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
                        description: Labels that an object must have.
                        maxProperties: 32
                        type: object
                    type: object
                  waitTimeout:
                    description: "How long after the start the drain waits for waitForPods before it evicts them too. Default: no limit."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                      rule: >-
                        self != '' &&
                        self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                        duration('8760h')
                type: object
              ignoreQuorum:
                description: >-
                  Reboots a control-plane node even if too few would be left. A cluster with only
                  one or two needs this.
                type: boolean
              nodeSelector:
                default: {}
                description: "Selects the nodes by label. Default: every node."
                properties:
                  matchExpressions:
                    description: Requirements that an object must meet.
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
                    description: Labels that an object must have.
                    maxProperties: 32
                    type: object
                type: object
              notify:
                description: "A webhook that is sent `{\"text\": \"...\"}` when a node starts or is back, and when the plan stops or is complete."
                nullable: true
                properties:
                  secretName:
                    description: >-
                      A Secret in the agents' namespace, which has the webhook's address under the
                      key url.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - secretName
                type: object
              paused:
                description: Starts no further node. One that is being drained or rebooted is finished.
                type: boolean
              prometheus:
                description: No node starts while this Prometheus has alerts, or does not answer.
                nullable: true
                properties:
                  query:
                    description: "Any result of this query holds the plan back. Default: every firing alert but Watchdog and InfoInhibitor."
                    maxLength: 2048
                    minLength: 1
                    nullable: true
                    type: string
                  url:
                    description: The address of Prometheus, as in `http://prometheus.monitoring.svc:9090`.
                    maxLength: 512
                    pattern: ^https?://[^@ ]+$
                    type: string
                required:
                - url
                type: object
              rebootTimeout:
                description: "The plan stops if a node is not back this long after its order to reboot. Default: 30m."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be from 1s to 8760h, in whole numbers with units, as in 30s or 1m30s
                  rule: >-
                    self != '' &&
                    self.matches('^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$') && duration(self) >= duration('1s') && duration(self) <=
                    duration('8760h')
              trigger:
                description: >-
                  Once reboots each existing node one time. WhenRequired reboots a node whenever
                  it has the sentinel file.
                enum:
                - Once
                - WhenRequired
                type: string
              window:
                description: "The days and hours in which nodes may be rebooted. Default: any time."
                nullable: true
                properties:
                  days:
                    description: "The days on which the window opens. Default: every day."
                    items:
                      description: A day of the week.
                      enum:
                      - Mon
                      - Tue
                      - Wed
                      - Thu
                      - Fri
                      - Sat
                      - Sun
                      type: string
                    maxItems: 7
                    type: array
                  end:
                    description: "When the window closes. A time that is not after the start is on the next day. Default: midnight."
                    nullable: true
                    pattern: ^([01]?[0-9]|2[0-3]):[0-5][0-9]$
                    type: string
                  start:
                    description: "When the window opens, as in \"22:00\". Default: midnight."
                    nullable: true
                    pattern: ^([01]?[0-9]|2[0-3]):[0-5][0-9]$
                    type: string
                  timeZone:
                    description: "The window's time zone, such as Europe/Berlin. The window follows daylight saving time. Default: UTC."
                    maxLength: 64
                    nullable: true
                    pattern: ^[A-Z][A-Za-z0-9_+/-]*$
                    type: string
                    x-kubernetes-validations:
                    - message: must be the name of a time zone, as in Europe/Berlin
                      rule: self != 'Local' && timestamp('2026-01-01T00:00:00Z').getHours(self) >= 0
                type: object
            required:
            - trigger
            type: object
          status:
            description: >-
              How a plan stands. It is absent until a leader that may reboot nodes has seen
              the object.
            nullable: true
            properties:
              conditions:
                default: []
                description: The condition Completed, for `kubectl wait`.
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
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              expectedEnd:
                description: When its last node should be done, if nothing holds it back.
                format: date-time
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                type: string
              message:
                default: ""
                description: What the plan is doing or waiting for.
                type: string
              nodes:
                description: The plan's nodes in order, each with its phase.
                items:
                  description: One node of a plan.
                  properties:
                    bootID:
                      description: Its boot id when it started.
                      nullable: true
                      type: string
                    estimate:
                      description: How long it should take, until it is done.
                      nullable: true
                      type: string
                    name:
                      description: The Node.
                      type: string
                    orderedAt:
                      description: When its reboot was ordered.
                      format: date-time
                      pattern: >-
                        ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                      type: string
                    phase:
                      description: Waiting, Starting, Draining, Rebooting, Recovering or Done.
                      type: string
                    startedAt:
                      description: When it started.
                      format: date-time
                      pattern: >-
                        ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                      type: string
                    workloads:
                      description: >-
                        The controllers whose pods were Ready on it and must be so again, as
                        NAMESPACE/KIND/NAME.
                      items:
                        type: string
                      type: array
                  required:
                  - name
                  - phase
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Idle
                description: Idle, Waiting, Running, Paused, Stopped or Completed.
                type: string
              progress:
                default: ""
                description: How many of its nodes are done, as in 2/5.
                type: string
              progressedAt:
                description: When the plan or one of its nodes last changed phase.
                format: date-time
                pattern: >-
                  ^2[0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])$
                type: string
              stalled:
                default: false
                description: >-
                  Whether the plan has stopped, or has made no progress for 30 minutes longer
                  than expected.
                type: boolean
              stopped:
                description: >-
                  Why the plan has stopped. It starts no node until `nodebaton reboot resume`
                  removes this.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: RebootPlan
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
apiVersion: v1
kind: Secret
type: nodebaton.io/heartbeat-key
metadata:
  name: nodebaton-heartbeat-key
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
---
# Node Health Check gathers the roles with this label into its own. Without it, nobody has this one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-remediation
  labels:
    app.kubernetes.io/name: nodebaton
    rbac.ext-remediation/aggregate-to-ext-remediation: "true"
rules:
  - {apiGroups: [nodebaton.io], resources: [fencejobtemplates], verbs: [get, list, watch]}
  - {apiGroups: [nodebaton.io], resources: [fencejobs], verbs: [get, list, watch, create, update, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-kept-pods
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # To annotate the pods that are kept, and to say that a shutdown has stopped them. The policy below confines this.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-agent
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # To follow its own Node and annotate it. An admission policy holds untrusted agents to that.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # To order the hand-offs of its node's pods.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-maintenance
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # A maintenance that waits for a boot is deleted when its node is back.
  - {apiGroups: [nodebaton.io], resources: [nodemaintenances], verbs: [list, watch, delete]}
  - {apiGroups: [nodebaton.io], resources: [nodemaintenances/status], verbs: [update]}
  # To cordon and label a Node, and to set its conditions.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # The pod of a DaemonSet that no longer exists does not belong to its node.
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
  # medik8s makes its namespace when it first runs, so no Role can be put there. The policy below confines the writes.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-suspension
  labels:
    app.kubernetes.io/name: nodebaton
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodebaton-trusted
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # To release a fenced node's pods, and to wait for their volumes. An adoption deletes pods too.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list]}
  # To honour medik8s's node Leases. A Role would need their namespace to exist.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodebaton-kept-pods
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodebaton-kept-pods}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
  - {kind: ServiceAccount, name: nodebaton-agent, namespace: "nodebaton"}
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
  name: nodebaton-maintenance
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodebaton-maintenance}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodebaton-suspension
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodebaton-suspension}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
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
  name: nodebaton-prune
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # To delete the old jobs that nodebaton made itself.
  - {apiGroups: [nodebaton.io], resources: [fencejobs], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodebaton-heartbeat-key
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [nodebaton-heartbeat-key], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodebaton-heartbeats
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  # A missed renewal starts the fast path, and a later one voids the proof that a node is off.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodebaton-trusted
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
rules:
  - {apiGroups: [nodebaton.io], resources: [fencepolicies], verbs: [get, list, watch]}
  - {apiGroups: [nodebaton.io], resources: [fencejobs], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [nodebaton.io], resources: [fencepolicies/status, fencejobs/status], verbs: [update]}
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
  name: nodebaton-prune
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodebaton-prune}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodebaton-heartbeat-key
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodebaton-heartbeat-key}
subjects:
  - {kind: ServiceAccount, name: nodebaton-trusted, namespace: "nodebaton"}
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
apiVersion: v1
kind: Service
metadata:
  name: nodebaton-metrics
  namespace: "nodebaton"
  labels:
    app.kubernetes.io/name: nodebaton
    app.kubernetes.io/component: metrics
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: nodebaton
  ports:
    - name: metrics
      port: 9847
      targetPort: 9847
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
      # It must work while the CNI and cluster DNS are down.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: Exists
            - matchExpressions:
              - key: node-role.kubernetes.io/controlplane
                operator: Exists
      containers:
        # No port is declared: it would become a hostPort, and keep the next agent Pending.
        - name: agent
          image: "localhost/nodebaton-fence:0.2.0"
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
            - --listen=[::]:9847
            - --log-format=text
            - --log-level=info
            - --trusted
            - --heartbeat-port=9847
            - --maintenance-max-nodes=1
            - --maintenance-max-unavailable=25%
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
            requests: {cpu: 250m, memory: 64Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: locks, mountPath: /run/nodebaton}
            - {name: journal, mountPath: /var/lib/nodebaton}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: locks
          hostPath: {path: /run/nodebaton, type: DirectoryOrCreate}
        - name: journal
          hostPath: {path: /var/lib/nodebaton, type: DirectoryOrCreate}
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
      # It must work while the CNI and cluster DNS are down.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: DoesNotExist
              - key: node-role.kubernetes.io/controlplane
                operator: DoesNotExist
      containers:
        # No port is declared: it would become a hostPort, and keep the next agent Pending.
        - name: agent
          image: "localhost/nodebaton:0.2.0"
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
            - --listen=[::]:9847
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
            requests: {cpu: 50m, memory: 16Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: locks, mountPath: /run/nodebaton}
            - {name: journal, mountPath: /var/lib/nodebaton}
      volumes:
        - name: locks
          hostPath: {path: /run/nodebaton, type: DirectoryOrCreate}
        - name: journal
          hostPath: {path: /var/lib/nodebaton, type: DirectoryOrCreate}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: nodebaton-trusted
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  # After Kubernetes' own components, and before its schema for all service accounts, at 9000.
  matchingPrecedence: 1000
  priorityLevelConfiguration: {name: workload-high}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: nodebaton-trusted, namespace: "nodebaton"}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-own-node
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: untrusted-agent
      expression: request.userInfo.username == 'system:serviceaccount:nodebaton:nodebaton-agent'
  variables:
    # The API server puts it into a pod's token. Any other token has none.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - name: ours
      expression: "['nodebaton.io/agent', 'nodebaton.io/handoff', 'nodebaton.io/reboot']"
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
  validations:
    - expression: variables.node == [object.metadata.name]
      message: an untrusted agent may change only the Node that its pod runs on
      reason: Forbidden
    - expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?generateName == oldObject.metadata.?generateName &&
        [variables.before, variables.after].all(annotations, annotations.all(key,
        key in variables.ours || variables.before[?key] == variables.after[?key]))
      message: an untrusted agent may change only the annotations nodebaton.io/agent, nodebaton.io/handoff and nodebaton.io/reboot
      reason: Forbidden
    - expression: >-
        variables.ours.all(key, variables.before[?key] == variables.after[?key] ||
        size(bytes(string(variables.after[?key].orValue('')))) <= 16384)
      message: an agent's annotation has at most 16 KiB
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-own-events
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [events], operations: [CREATE]}
  matchConditions:
    - name: untrusted-agent
      expression: request.userInfo.username == 'system:serviceaccount:nodebaton:nodebaton-agent'
  variables:
    # The API server puts it into a pod's token. Any other token has none.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    # The type check would take it for an Event of events.k8s.io, and warn.
    - name: event
      expression: dyn(object)
  validations:
    - expression: >-
        variables.event.?source.?component.orValue('') == 'nodebaton' &&
        variables.node == [variables.event.?source.?host.orValue('')] &&
        variables.event.?reportingComponent.orValue('') == '' && variables.event.?reportingInstance.orValue('') == ''
      message: an untrusted agent's Event must name nodebaton on its own node as the source
      reason: Forbidden
    # So none can tell of a fence or a maintenance.
    - expression: >-
        variables.event.?involvedObject.?kind.orValue('') in ['DaemonSet', 'Pod'] || (
        variables.event.?involvedObject.?kind.orValue('') == 'Node' && variables.event.?reason.orValue('') == 'InvalidLogLevel' &&
        variables.node == [variables.event.?involvedObject.?name.orValue('')])
      message: an untrusted agent's Event must be about a DaemonSet, a pod or its own Node's log level
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-fence-jobs
  labels:
    app.kubernetes.io/name: nodebaton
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-node-shutdown
  labels:
    app.kubernetes.io/name: nodebaton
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
      expression: dyn(object).metadata.managedFields.filter(it, has(it.time)).map(it, timestamp(it.time)).max()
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-stopping-pods
  labels:
    app.kubernetes.io/name: nodebaton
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
      expression: dyn(object).metadata.managedFields.filter(it, has(it.time)).map(it, timestamp(it.time)).max()
  validations:
    # The mark has the time of the agent's clock, which may be far ahead.
    - expression: >-
        oldObject.status.conditions.filter(it, it.type == 'Ready').map(it, variables.now - timestamp(dyn(it).lastTransitionTime))
        .all(age, age > duration('5m') || age < duration('-1m'))
      message: nodebaton keeps this pod not Ready, because its node is shutting down
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-kept-pods
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: agent
      expression: >-
        ['trusted', 'agent'].exists(it, request.userInfo.username == 'system:serviceaccount:nodebaton:nodebaton-' + it)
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-leases
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
  matchConditions:
    - name: ours
      expression: >-
        request.userInfo.username in ['system:serviceaccount:nodebaton:nodebaton-trusted',
        'system:serviceaccount:nodebaton:nodebaton-uninstall']
  validations:
    - expression: >-
        request.namespace == 'medik8s-leases'
        || (request.namespace == 'nodebaton' && (request.name == 'nodebaton-leader' || request.name.startsWith('watchdog-')))
      message: nodebaton may write only its leader's Lease, its watchdogs' and those in medik8s-leases
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-suspension
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [UPDATE], resources: [daemonsets, daemonsets/status]}
  matchConditions:
    - name: trusted-agent
      expression: request.userInfo.username == 'system:serviceaccount:nodebaton:nodebaton-trusted'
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodebaton-markers
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [configmaps]}
  matchConditions:
    - name: trusted-agent
      expression: request.userInfo.username == 'system:serviceaccount:nodebaton:nodebaton-trusted'
  variables:
    - name: keys
      expression: >-
        request.name.startsWith('nodebaton-rolled-back-') ? ['checksum'] : request.name.startsWith('nodebaton-copy-key-') ? ['key', 'release'] : []
  validations:
    - expression: >-
        size(variables.keys) > 0 ||
        (request.namespace == 'nodebaton' && (request.operation == 'CREATE' || (request.operation == 'UPDATE' &&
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-own-node
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-own-node
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-own-events
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-own-events
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-fence-jobs
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-fence-jobs
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-node-shutdown
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-node-shutdown
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-stopping-pods
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-stopping-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-kept-pods
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-kept-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-leases
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-leases
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-suspension
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-suspension
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodebaton-markers
  labels:
    app.kubernetes.io/name: nodebaton
spec:
  policyName: nodebaton-markers
  validationActions: [Deny]
