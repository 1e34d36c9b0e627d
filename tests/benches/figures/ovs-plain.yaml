# The baseline: Open vSwitch under a plain rolling update. The old pod saves its rules as it stops, and
# the new one restores them, both with ovs-ctl's own functions.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: plain}
spec:
  selector:
    matchLabels: {app: plain}
  template:
    metadata:
      labels: {app: plain}
    spec:
      hostNetwork: true
      nodeSelector: {kubernetes.io/hostname: "@NODE@"}
      containers:
        - name: ovs
          image: "@IMAGE@"
          securityContext: {privileged: true}
          env:
            - {name: TMPDIR, value: /run/openvswitch}
          command:
            - sh
            - -c
            - |
              PATH=$PATH:/usr/share/openvswitch/scripts
              stop() { ovs-save save-flows br0 >$TMPDIR/restore; kill `cat $TMPDIR/*.pid`; exit; }
              trap stop TERM
              rm -f $TMPDIR/*.pid
              ovs-ctl start @OPTIONS@ --no-ovs-vswitchd
              ovs-vsctl --no-wait set Open_vSwitch . other_config:flow-restore-wait=true
              ovs-ctl start @OPTIONS@ --no-ovsdb-server
              [ ! -e $TMPDIR/restore ] || sh $TMPDIR/restore
              ovs-vsctl remove Open_vSwitch . other_config flow-restore-wait
              touch /started
              sleep infinity & wait
          resources: {requests: {cpu: 400m}}
          readinessProbe:
            exec:
              command: [test, -e, /started]
            periodSeconds: 3
          volumeMounts:
            - {name: sockets, mountPath: /run/openvswitch}
            - {name: database, mountPath: /var/lib/openvswitch}
      volumes:
        - name: sockets
          hostPath: {path: /run/openvswitch, type: DirectoryOrCreate}
        - name: database
          hostPath: {path: /var/lib/openvswitch, type: DirectoryOrCreate}
