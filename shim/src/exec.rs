//! `nodebaton-shim exec`: gives an init container or a sidecar the pod's kept configuration, with no hand-off.

use std::{
    convert::Infallible,
    env,
    ffi::OsString,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::signal::{SigSet, SigmaskHow},
};
use nodebaton_core::handoff::hook::RunReason;

use crate::{
    environment::{self, EnvironmentError},
    options::Exec,
    procfs,
    views::{Container, ViewError, Views},
    volume::STARTED,
};

const RECHECK_DELAY: Duration = Duration::from_millis(10);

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
    match options.is_helper {
        true => prepare_helper(options, &mut command)?,
        false => prepare_container(options)?,
    }
    if let Some(saved) = &options.environment {
        saved.required.hide_variables(&mut command);
    }
    let error = command.args(&options.command[1..]).exec();
    Err(ExecError::Start(options.command[0].clone(), error))
}

fn prepare_container(options: &Exec) -> Result<(), ExecError> {
    if let Some(saved) = &options.environment {
        // Nothing shows that a later start is good, and it may have a bad release's values before the marker is there.
        let first = environment::restore(saved)?.filter(|_| environment::kept(saved).is_none());
        let stored = first.map_or(Ok(()), |it| it.save(saved));
        if let Err(error) = stored.and_then(|()| environment::copy_to_disk(saved)) {
            warn(error.to_string());
        }
    }
    if !options.volumes.copied.is_empty() {
        views(options)?.prepare_start(RunReason::ColdStart, &mut warn);
        start_follower()
            .map_err(|error| ExecError::Start("nodebaton-shim follow".into(), error))?;
    }
    Ok(())
}

fn views(options: &Exec) -> Result<Views, ViewError> {
    let container = match options.is_init {
        true => Container::Init,
        false => Container::Sidecar,
    };
    Views::new(&options.volumes, &options.unit, container)
}

fn prepare_helper(options: &Exec, command: &mut Command) -> Result<(), EnvironmentError> {
    // A postStart hook runs beside the container's command, perhaps before that has filled the views.
    for volume in &options.volumes.copied {
        while !volume.dir.join(STARTED).join(&options.unit).exists() {
            thread::sleep(RECHECK_DELAY);
        }
    }
    if let Some(saved) = &options.environment {
        environment::restore_in(command, saved)?;
    }
    Ok(())
}

/// The process ends with its container. It blocks all signals, since one to the command's group is not meant for it.
fn start_follower() -> io::Result<()> {
    let flags = env::args_os().skip(2).take_while(|it| it != "--");
    let mut follower = Command::new(env::current_exe()?);
    follower.arg("follow").args(flags).env_clear();
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    follower.stdin(Stdio::null()).spawn()?;
    Ok(mask.thread_set_mask()?)
}

/// `nodebaton-shim follow`, which keeps the views up to date.
pub(crate) fn follow(options: &Exec) -> Result<Infallible, ExecError> {
    // A probe's `pgrep -f` must not take this process for the command. The views work either way.
    let _ = procfs::hide_arguments("follow");
    let mut views = views(options)?;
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
