pub(crate) async fn run(context: crate::daemon::Context, _config: super::runner::Config) {
    context.shutdown.cancelled().await;
}
