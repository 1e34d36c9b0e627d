//! `nodebaton-shim exec`: gives an init container or a sidecar the pod's kept configuration, with no hand-off.

use std::{
    convert::Infallible,
    env,
    ffi::OsString,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::signal::SigSet,
};

use crate::{
    environment::{self, EnvironmentError},
    options::Exec,
    views::{ViewError, Views},
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ExecError {
    #[error(transparent)]
    Environment(#[from] EnvironmentError),
    #[error(transparent)]
    View(#[from] ViewError),
    #[error("cannot start {0:?}: {1}")]
    Start(OsString, io::Error),
}

/// Becomes the command, so that the container's first process and its signals are as without the shim.
pub(crate) fn exec(options: &Exec) -> Result<Infallible, ExecError> {
    let mut command = Command::new(&options.command[0]);
    if let Some(saved) = &options.environment {
        if let Some(launch) = environment::restore(saved)? {
            launch.save(saved)?;
        }
        if let Err(error) = environment::copy_to_disk(saved) {
            warn(error.to_string());
        }
        saved.required.hide_variables(&mut command);
    }
    if !options.volumes.is_empty() {
        Views::new(&options.volumes, &options.unit)?;
        start_follower()
            .map_err(|error| ExecError::Start("nodebaton-shim follow".into(), error))?;
    }
    let error = command.args(&options.command[1..]).exec();
    Err(ExecError::Start(options.command[0].clone(), error))
}

/// The process ends with its container.
fn start_follower() -> io::Result<()> {
    let flags = env::args_os().skip(2).take_while(|it| it != "--");
    let mut follower = Command::new(env::current_exe()?);
    follower.arg("follow").args(flags).env_clear();
    follower.stdin(Stdio::null()).spawn().map(drop)
}

/// `nodebaton-shim follow`, which keeps the views up to date.
pub(crate) fn follow(options: &Exec) -> Result<Infallible, ExecError> {
    // A signal to the command's group, or from `pkill -f`, is not meant for this process.
    let _ = SigSet::all().thread_block();
    let mut views = Views::new(&options.volumes, &options.unit)?;
    loop {
        let sources = views
            .descriptor()
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = ppoll(
            &mut Vec::from_iter(sources),
            views.poll_interval().map(Into::into),
            None,
        );
        views.follow_updates(&mut warn);
    }
}

fn warn(message: String) {
    let _ = writeln!(io::stderr(), "nodebaton-shim: {message}");
}
