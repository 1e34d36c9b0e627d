//! The monotonic clock that the state machines are fed.

use nix::time::{ClockId, clock_gettime};
use nodebaton_proto::time::Moment;

/// `CLOCK_BOOTTIME` goes on while the machine is suspended, so a claim cannot outlive its term there.
pub(crate) fn now() -> Moment {
    let reading = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME");
    Moment::from_origin(reading.into())
}

/// Sleeps until `deadline`, or for ever if there is none.
pub(crate) async fn sleep_until(deadline: Option<Moment>) {
    match deadline {
        Some(deadline) => tokio::time::sleep(deadline.since(now())).await,
        None => std::future::pending().await,
    }
}
