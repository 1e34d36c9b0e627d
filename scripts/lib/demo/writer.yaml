# A StatefulSet that appends its node's name to a file on the lab's shared storage. It starts on FIRST_NODE.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: writer
spec:
  selector:
    matchLabels: {app: writer}
  template:
    metadata:
      labels: {app: writer}
    spec:
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [FIRST_NODE]}]
      containers:
        - name: writer
          image: localhost/busybox:lab
          command: [sh, -c, 'while true; do echo "$NODE" >>/data/writes; sleep 0.1; done']
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - name: data
          hostPath: {path: /srv}
