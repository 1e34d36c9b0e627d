//! The CSI driver that the fence tests rely on.

use std::{fs, time::Duration};

use nodebaton_tests::{
    csi::Csi,
    lab::{BUSYBOX_IMAGE, Lab},
    wait,
};

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_pod_moves_with_its_volume_only_once_that_is_detached() {
    let lab = Lab::exclusive();
    let volume = Csi::install(&lab).volume(lab.namespace(), "data");
    lab.apply(&format!(
        "apiVersion: apps/v1
kind: StatefulSet
metadata: {{name: web}}
spec:
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}}}
    spec:
      terminationGracePeriodSeconds: 1
      volumes: [{{name: data, persistentVolumeClaim: {{claimName: data}}}}]
      containers:
        - name: web
          image: {BUSYBOX_IMAGE}
          command: [sh, -c, 'echo $NODE >>/data/starts; exec sleep 1000']
          env: [{{name: NODE, valueFrom: {{fieldRef: {{fieldPath: spec.nodeName}}}}}}]
          volumeMounts: [{{name: data, mountPath: /data}}]"
    ));
    let starts = || {
        let text = fs::read_to_string(volume.directory().join("starts")).unwrap_or_default();
        text.lines().map(str::to_owned).collect::<Vec<_>>()
    };
    let first = wait::for_value("the pod to write to its volume", || starts().pop());
    assert_eq!(volume.attached_to(), [first.as_str()]);

    volume.hold_detach();
    lab.kubectl(&["cordon", &first]);
    lab.kubectl(&["delete", "pod", "web-0"]);
    wait::until("the request to detach", || volume.detach_requested());
    wait::throughout(Duration::from_secs(5), "the volume is held", || {
        volume.attached_to() == [first.as_str()] && starts().len() == 1
    });

    volume.release_detach();
    let second = wait::for_value("the pod to start again", || starts().get(1).cloned());
    assert_ne!(second, first);
    assert_eq!(volume.attached_to(), [second]);
}
