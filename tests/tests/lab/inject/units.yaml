# Two daemons that note what they do. The store has a value that only its hooks can carry to another pod.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pair
spec:
  minReadySeconds: 600
  selector:
    matchLabels: {app: pair}
  template:
    metadata:
      labels: {app: pair}
      annotations:
        nodebaton.io/ready: exec:test -e /tmp/up
        front.nodebaton.io/needs: store
        store.nodebaton.io/hook-save: cat /tmp/value >$NODEBATON_STATE
        store.nodebaton.io/hook-restore: >-
          until test -e /tmp/up; do sleep 0.1; done;
          cp $NODEBATON_STATE /tmp/value && echo "restore @VERSION@ $NODEBATON_REASON" >>/journal/lines
    spec:
      nodeSelector: {kubernetes.io/hostname: "@NODE@"}
      containers:
        - name: store
          image: localhost/busybox:lab
          command:
            - sh
            - -c
            - &daemon |
              note() { echo "$1 $0 @VERSION@" >>/journal/lines; }
              trap 'note stop; rm /tmp/up; exit' TERM
              note start
              mkdir -p /tmp
              touch /tmp/up
              until rm /tmp/crash 2>/dev/null; do sleep 0.1; done
              note crash
              exit 3
            - store
          volumeMounts: &mounts
            - {name: journal, mountPath: /journal}
        - name: front
          image: localhost/busybox:lab
          command: [sh, -c, *daemon, front]
          volumeMounts: *mounts
      volumes:
        - name: journal
          hostPath: {path: "@JOURNAL@", type: DirectoryOrCreate}
