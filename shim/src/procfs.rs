//! What the shim reads from the kernel's files about itself and its container, and writes there.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    process,
};

/// The numbers of fields of `stat` in proc(5).
const PARENT: usize = 4;
const ARGUMENTS_START: usize = 48;
const ARGUMENTS_END: usize = 49;
/// Process ids that are used again during a walk could make it endless.
const MAX_ANCESTORS: usize = 256;

fn stat_field(process: &str, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    // The second field is a name in brackets, which may be any bytes.
    let rest = stat.rsplit(|byte| *byte == b')').next()?;
    let mut fields = str::from_utf8(rest).ok()?.split_whitespace();
    fields.nth(number - 3)?.parse().ok()
}

/// Leaves only the `verb` of the shim's arguments, among which a hook's `pkill -f` would find the daemon's name.
pub(crate) fn hide_arguments(verb: &str) -> io::Result<()> {
    let (start, end) = stat_field("self", ARGUMENTS_START)
        .zip(stat_field("self", ARGUMENTS_END))
        .filter(|(start, end)| start < end)
        .ok_or(io::ErrorKind::Unsupported)?;
    let mut arguments = format!("nodebaton-shim\0{verb}\0").into_bytes();
    arguments.resize(usize::try_from(end - start).map_err(io::Error::other)?, 0);
    File::options()
        .write(true)
        .open("/proc/self/mem")?
        .write_all_at(&arguments, start)
}

pub(crate) fn is_descendant_or_gone(pid: u32) -> bool {
    let mut pid = u64::from(pid);
    for _ in 0..MAX_ANCESTORS {
        match stat_field(&pid.to_string(), PARENT) {
            Some(0) => return false,
            Some(parent) if parent != u64::from(process::id()) => pid = parent,
            _ => return true,
        }
    }
    false
}

/// How many processes of this cgroup the kernel has killed for memory.
pub(crate) fn oom_kills() -> Option<u64> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path_in = |controller| {
        cgroups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers
                .split(',')
                .any(|it| it == controller)
                .then_some(path)
        })
    };
    let (root, path, file) = match path_in("memory") {
        Some(path) => ("/sys/fs/cgroup/memory", path, "memory.oom_control"),
        None => ("/sys/fs/cgroup", path_in("")?, "memory.events"),
    };
    // A container may have its own cgroup mounted as the root, while the path is still the host's.
    let counters = fs::read_to_string(format!("{root}{path}/{file}"))
        .or_else(|_| fs::read_to_string(format!("{root}/{file}")))
        .ok()?;
    counters
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
