//! The driver's node plugin: registers with one kubelet and publishes volumes for its pods.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::{fs::symlink, net::UnixListener},
    },
    path::{Path, PathBuf},
    thread,
};

use super::{
    DRIVER,
    grpc::{self, field, message},
};

/// `var_lib` is where the host sees the node's `/var/lib`. The socket is in there, so the kubelet
/// finds it again after a reboot.
pub(super) fn start(node: &'static str, var_lib: &Path) {
    let registry = File::open(var_lib.join("kubelet/plugins_registry")).unwrap();
    // A socket's address holds only 108 bytes.
    let socket = format!("/proc/self/fd/{}/{DRIVER}.sock", registry.as_raw_fd());
    remove(Path::new(&socket)).unwrap();
    let listener = UnixListener::bind(socket).unwrap();
    let plugin = Plugin {
        node,
        var_lib: var_lib.to_owned(),
    };
    thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            let plugin = plugin.clone();
            thread::spawn(move || grpc::serve(client, |name, call| plugin.answer(name, call)));
        }
    });
}

#[derive(Clone)]
struct Plugin {
    node: &'static str,
    var_lib: PathBuf,
}

impl Plugin {
    fn answer(&self, method: &str, request: &[u8]) -> io::Result<Vec<u8>> {
        match method {
            // With no endpoint in the answer, the kubelet calls the driver on this same socket.
            "GetInfo" => return Ok(message(&[(1, "CSIPlugin"), (2, DRIVER), (4, "1.0.0")])),
            "NodeGetInfo" => return Ok(message(&[(1, self.node)])),
            "NotifyRegistrationStatus" | "NodeGetCapabilities" => {}
            // A link serves for a mount: the container runtime follows it. Every node has /srv.
            "NodePublishVolume" => {
                let target = self.on_host(field(request, 4));
                remove(&target)?;
                symlink(Path::new("/srv").join(field(request, 1)), target)?;
            }
            "NodeUnpublishVolume" => remove(&self.on_host(field(request, 2)))?,
            _ => return Err(io::Error::other(format!("{method} is not implemented"))),
        }
        Ok(Vec::new())
    }

    fn on_host(&self, path: &str) -> PathBuf {
        self.var_lib.join(path.strip_prefix("/var/lib/").unwrap())
    }
}

fn remove(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
