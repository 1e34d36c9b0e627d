//! What the commands print.

use std::io::{self, Write};

/// A reader that has left, like `head`, must not change the exit code.
pub(crate) fn write(text: &str) -> io::Result<()> {
    let mut out = io::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub(crate) fn print(line: &str) -> io::Result<()> {
    write(&format!("{line}\n"))
}

pub(crate) fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "nodebaton: {message}");
}
