//! The I/O of a lock directory, shared by the shim and the agent. It is not a stable interface.

pub mod clock;
pub mod directory;
pub mod lock;
pub mod mesh;
pub mod processes;
pub mod survey;
pub mod sys;
pub mod tidy;

use std::hash::{BuildHasher, RandomState};

use nodebaton_proto::handoff::format::Token;

/// A token that no other run has. The standard library keys each `RandomState` from the kernel's
/// random source.
pub fn new_token() -> Token {
    Token::new(RandomState::new().hash_one(clock::now()))
}
