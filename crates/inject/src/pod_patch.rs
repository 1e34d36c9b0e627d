//! Adds the shim's init container, volumes, command and probes to a pod, and removes them again.

use nodebaton_core::names::NAMESPACE_VARIABLE;
use serde_json::{Value, json};

use crate::{
    config_copies::{self, Copies, parts},
    json_path::{self, items_mut, prepend, remove_named},
    model::{Container, DaemonSet, Metadata, Pod},
    names::{ID_VARIABLE, POD_IP_VARIABLE, SHIM},
    replaced::Replaced,
    unit::{self, Unit},
};

const POD_NAME_VARIABLE: &str = "NODEBATON_POD_NAME";
const VARIABLES: [&str; 3] = [ID_VARIABLE, NAMESPACE_VARIABLE, POD_IP_VARIABLE];

pub(crate) const DEFAULT_IMAGE: &str = concat!("localhost/nodebaton:", env!("CARGO_PKG_VERSION"));
const INSTALLER: &str = "nodebaton";
const BIN_VOLUME: &str = "nodebaton-bin";
const RUN_VOLUME: &str = "nodebaton-run";
const VOLUMES: [&str; 8] = [
    BIN_VOLUME,
    RUN_VOLUME,
    config_copies::VOLUMES[0],
    config_copies::VOLUMES[1],
    config_copies::VOLUMES[2],
    config_copies::VOLUMES[3],
    config_copies::VOLUMES[4],
    config_copies::VOLUMES[5],
];
const HOST_ROOT: &str = "/run/nodebaton";
const BIN: &str = "/nodebaton/bin";
const RUN: &str = "/nodebaton/run";
const EXEC_HANDLERS: [&str; 5] = [
    "startupProbe.exec",
    "readinessProbe.exec",
    "livenessProbe.exec",
    "lifecycle.postStart.exec",
    "lifecycle.preStop.exec",
];

/// Three failures, a second apart, make a pod unready.
pub(crate) const READINESS_LAG: u64 = 3;

/// An injection keeps the image and the mounts that an earlier one chose, or the pods would roll for nothing.
#[derive(Default)]
pub(crate) struct Choices {
    pub image: Option<String>,
    /// The kubelet fills in the namespace. It mounts only that subdirectory of the root.
    pub late_namespace: bool,
    pub adopts: bool,
}

/// The image in the same repository that has this release's tag.
pub(crate) fn with_current_tag(image: &str) -> String {
    let name_at = image.rfind('/').map_or(0, |slash| slash + 1);
    let end = (image[name_at..].find([':', '@'])).map_or(image.len(), |at| name_at + at);
    format!("{}:{}", &image[..end], env!("CARGO_PKG_VERSION"))
}

pub(crate) fn runs_shim(pod: &Pod) -> bool {
    let mut programs = pod.containers.iter().filter_map(|it| it.command.first());
    programs.any(|program| program.ends_with("nodebaton-shim"))
}

/// Names and paths of ours that the pod uses for something else.
pub(crate) fn conflicts(set: &DaemonSet, units: &[Unit], copies: &Copies) -> Vec<String> {
    let pod = &set.spec.template.spec;
    let mut taken = Vec::new();
    for container @ Container { name, env, .. } in pod.all_containers() {
        taken.extend((name == INSTALLER).then(|| format!("the container name {name}")));
        if unit::is_wrapped(container, units) || copies.needs_exec(container) {
            let variables = env.iter().filter(|it| VARIABLES.contains(&&*it.name));
            taken.extend(variables.map(|it| format!("container {name}: the variable {}", it.name)));
            let paths = container.volume_mounts.iter().map(|it| &it.mount_path);
            let ours = paths.filter(|path| std::path::Path::new(path).starts_with("/nodebaton"));
            taken.extend(ours.map(|path| format!("container {name}: the mountPath {path}")));
        }
    }
    let is_ours = |name: &str| VOLUMES.contains(&name) || name.starts_with(parts::PREFIX);
    let volumes = pod.volumes.iter().filter(|it| is_ours(&it.name));
    taken.extend(volumes.map(|volume| format!("the volume name {}", volume.name)));
    let explain = |what| format!("{what} is needed for the shim; choose another");
    taken.into_iter().map(explain).collect()
}

/// Adds the init container and the volumes.
pub(crate) fn add_installer(
    pod: &mut Value,
    owner: &Metadata,
    choices: &Choices,
    units: &[Unit],
    copies: &Copies,
) {
    let mut command =
        Vec::from(["nodebaton-shim", "install", "--to", BIN, "--dir", RUN].map(String::from));
    command.push(match choices.late_namespace {
        true => format!("--owner={}", owner.name),
        false => format!("--owner={}/{}", owner.namespace, owner.name),
    });
    if units.iter().any(Unit::needs_probe) {
        command.push("--with-probe".into());
    }
    let config = copies.installer();
    command.extend(config.flags);
    let mut mounts = vec![
        json!({"name": BIN_VOLUME, "mountPath": BIN}),
        run_mount(owner, choices),
    ];
    let mut variables = vec![
        field(NAMESPACE_VARIABLE, "metadata.namespace"),
        field(POD_NAME_VARIABLE, "metadata.name"),
    ];
    variables.extend((!config.mounts.is_empty()).then(|| field(ID_VARIABLE, "metadata.uid")));
    mounts.extend(config.mounts);
    let mut installer = json!({
        "name": INSTALLER,
        "image": choices.image.as_deref().unwrap_or(DEFAULT_IMAGE),
        "command": command,
        "env": variables,
        // So `kubectl describe` shows which object is missing, as it would for a required one.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        // The kubelet creates the directory as root, so only root can open it to the daemon's user.
        "securityContext": {
            "runAsUser": 0,
            // The files of a volume have the group 0, and so must their copies.
            "runAsGroup": 0,
            "runAsNonRoot": false,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": mounts,
    });
    // A container's own figures leave the pod's total and its QoS class as they are, and meet its quota.
    for bound in ["requests", "limits"] {
        for resource in ["cpu", "memory"] {
            let path = ["resources", bound, resource];
            let amount = json_path::get(&pod["containers"][0], &path);
            json_path::set(&mut installer, &path, amount.clone());
        }
    }
    let directory = match choices.late_namespace {
        true => HOST_ROOT.into(),
        false => format!("{HOST_ROOT}/{}/{}", owner.namespace, owner.name),
    };
    prepend(pod, "initContainers", vec![installer]);
    let mut volumes = vec![
        json!({"name": BIN_VOLUME, "emptyDir": {}}),
        json!({"name": RUN_VOLUME, "hostPath": {"path": directory, "type": "DirectoryOrCreate"}}),
    ];
    volumes.extend(copies.volumes());
    prepend(pod, "volumes", volumes);
}

pub(crate) fn remove_installer(pod: &mut Value) -> Choices {
    let installer = remove_named(pod, "initContainers", &[INSTALLER]).pop();
    let volumes = remove_named(pod, "volumes", &VOLUMES);
    Choices {
        image: installer.and_then(|it| Some(it["image"].as_str()?.into())),
        late_namespace: volumes.iter().any(|it| it["hostPath"]["path"] == HOST_ROOT),
        adopts: false,
    }
}

/// Puts a container's daemon under the shim. Its `args` stay, and so follow the command as before.
pub(crate) fn wrap(
    container: &mut Value,
    unit: &Unit,
    set: &DaemonSet,
    choices: &Choices,
    config: &config_copies::Redirected,
) -> Replaced {
    let target = [format!("--dir={RUN}"), format!("--unit={}", unit.name)];
    let mut replaced = Replaced::default();
    if let Some(entrypoint) = &unit.entrypoint {
        replaced.set(container, "command", json!(entrypoint));
    }
    let mut words = vec![json!(SHIM), json!("run")];
    let flags = target.iter().chain(&unit.flags).chain(&config.flags);
    words.extend(flags.map(|flag| json!(flag)));
    words.push(json!("--"));
    prepend(container, "command", words);

    let mut variables = pod_identity(choices);
    variables.push(field(POD_IP_VARIABLE, "status.podIP"));
    prepend(container, "env", variables);
    let mut mounts = vec![bin_mount(), run_mount(&set.metadata, choices)];
    mounts.extend_from_slice(&config.mounts);
    prepend(container, "volumeMounts", mounts);

    for path in ["startupProbe", "lifecycle.postStart"] {
        replaced.set(container, path, Value::Null);
    }
    // A server-side apply cannot change the kind of a handler that another manager wrote, and kubectl
    // takes such fields over only after an apply has passed. So `--adopt` leaves that to the next injection.
    let must_wait =
        |handler: &Value| choices.adopts && handler.is_object() && handler["exec"].is_null();
    let announces = unit.must_announce_stop && !must_wait(&container["lifecycle"]["preStop"]);
    let announce = json!({"exec": {"command": [SHIM, "announce-stop", target[0], target[1]]}});
    replaced.set(
        container,
        "lifecycle.preStop",
        announces.then_some(announce).into(),
    );
    // The probes ask the shim, never the port, which the other pod's daemon may be serving.
    let mut ask_shim = |container: &mut Value, path: &str, question: &str, period: u32| {
        let command = json!([SHIM, "probe", question, target[0], target[1]]);
        let probe =
            json!({"exec": {"command": command}, "periodSeconds": period, "timeoutSeconds": 5});
        let probe = (!must_wait(&container[path])).then_some(probe);
        replaced.set(container, path, Value::Null);
        json_path::set(container, &[path], probe.into());
    };
    ask_shim(container, "livenessProbe", "live", 10);
    // With `--adopt` there is no other pod, so the container's own probe will do. It may name a port.
    if !must_wait(&container["readinessProbe"]) {
        ask_shim(container, "readinessProbe", "ready", 1);
        if set.spec.template.spec.host_network {
            replaced.set(container, "ports", Value::Null);
        }
    }
    replaced
}

/// Starts the command of an init container or a sidecar through the shim, which keeps its configuration.
pub(crate) fn wrap_init(
    container: &mut Value,
    entrypoint: Option<&Vec<String>>,
    choices: &Choices,
    config: &config_copies::Redirected,
) -> Replaced {
    let mut replaced = Replaced::default();
    if let Some(entrypoint) = entrypoint {
        replaced.set(container, "command", json!(entrypoint));
    }
    prepend(container, "env", pod_identity(choices));
    let words = |last: &[&str]| {
        let flags = config.flags.iter().map(String::as_str);
        let words = [SHIM, "exec"]
            .into_iter()
            .chain(flags)
            .chain(last.iter().copied());
        Vec::from_iter(words.map(Value::from))
    };
    prepend(container, "command", words(&["--"]));
    // The kubelet gives these the container's present variables.
    for path in EXEC_HANDLERS {
        let mut exec = json_path::get(container, &Vec::from_iter(path.split('.'))).clone();
        if exec["command"][0].is_string() {
            prepend(&mut exec, "command", words(&["--helper", "--"]));
            replaced.set(container, path, exec);
        }
    }
    prepend(
        container,
        "volumeMounts",
        [&[bin_mount()], &config.mounts[..]].concat(),
    );
    replaced
}

/// The variables that the mounts of the host's directories are expanded from.
fn pod_identity(choices: &Choices) -> Vec<Value> {
    let mut variables = vec![field(ID_VARIABLE, "metadata.uid")];
    if choices.late_namespace {
        variables.push(field(NAMESPACE_VARIABLE, "metadata.namespace"));
    }
    variables
}

/// The reverse of [`wrap`] and [`wrap_init`], but for what it replaced. False if the container is not wrapped.
pub(crate) fn unwrap(container: &mut Value) -> bool {
    let command = items_mut(container, "command");
    let is_wrapped = command.first().is_some_and(|program| program == SHIM);
    let end = command.iter().position(|word| word == "--");
    let Some(end) = end.filter(|_| is_wrapped) else {
        return false;
    };
    container["command"] = command[end + 1..].to_vec().into();
    remove_named(container, "env", &VARIABLES);
    remove_named(container, "volumeMounts", &VOLUMES);
    for probe in ["readinessProbe", "livenessProbe"] {
        let command = &container[probe]["exec"]["command"];
        if command[0] == SHIM && command[1] == "probe" {
            json_path::take(container, &[probe]);
        }
    }
    true
}

fn bin_mount() -> Value {
    json!({"name": BIN_VOLUME, "mountPath": BIN, "readOnly": true})
}

fn run_mount(owner: &Metadata, choices: &Choices) -> Value {
    let mut mount = json!({"name": RUN_VOLUME, "mountPath": RUN});
    if choices.late_namespace {
        mount["subPathExpr"] = format!("$({NAMESPACE_VARIABLE})/{}", owner.name).into();
    }
    mount
}

fn field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}
