//! Links the released shim with `rare-code.ld`, which keeps an idle shim small.

use std::env;

fn main() -> Result<(), env::VarError> {
    println!("cargo::rerun-if-changed=rare-code.ld");
    if env::var("PROFILE")? == "release" {
        let directory = env::var("CARGO_MANIFEST_DIR")?;
        println!("cargo::rustc-link-arg-bins=-T{directory}/rare-code.ld");
    }
    Ok(())
}
