//! The monotonic clock that the state machines are fed.

use nodebaton_proto::time::Moment;
pub(crate) use nodebaton_shim::clock::now;

/// Sleeps until `deadline`, or for ever if there is none.
pub(crate) async fn sleep_until(deadline: Option<Moment>) {
    match deadline {
        Some(deadline) => tokio::time::sleep(deadline.since(now())).await,
        None => std::future::pending().await,
    }
}
