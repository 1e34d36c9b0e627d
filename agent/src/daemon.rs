//! `nodebaton agent`: starts the duties, and ends when one of them does.

pub(crate) mod node_lock;
mod options;
pub(crate) mod trusted;

use std::{path::Path, time::Duration};

use anyhow::{Context as _, bail};
use nodebaton_proto::{names, report::AgentReport};
use prometheus::{IntGaugeVec, opts};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

pub(crate) use self::options::Options;
use crate::{
    cluster::{Clients, own_node},
    handoff,
    report::{
        annotations::Annotations,
        board::Board,
        chronicle,
        events::Recorder,
        http, journal, log_level,
        logs::{self, Level, Logs},
    },
};

pub(crate) const USUAL_ROOT: &str = "/run/nodebaton";
/// How long a duty may take to give up its Lease and claims.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);
const TRIM_EVERY: Duration = Duration::from_secs(10);

/// What a duty has to work with in a cluster.
#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) node_name: String,
    pub(crate) namespace: String,
    pub(crate) clients: Clients,
    pub(crate) events: Recorder,
    pub(crate) board: Board,
    /// Cancelled when the agent is told to stop.
    pub(crate) shutdown: CancellationToken,
}

pub(crate) fn run(options: Options) -> anyhow::Result<()> {
    let logs = logs::start(&options.logs);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(take_the_node(options, logs));
    // A thread may still be waiting for the node's lock.
    runtime.shutdown_background();
    result
}

async fn take_the_node(options: Options, logs: Logs) -> anyhow::Result<()> {
    let shutdown = cancel_on_signal()?;
    let clients = match options.standalone {
        true => None,
        false => Some(Clients::from_environment().await?),
    };
    let Some(lock) = shutdown
        .run_until_cancelled(node_lock::acquire(&options.root))
        .await
    else {
        return Ok(());
    };
    // It also gives the journal one writer.
    let _lock = lock?;
    match &options.journal_dir {
        Some(dir) => logs.journal.create(dir),
        // Where this is missing, so is the mount, and a journal would not outlive the container.
        None if !options.standalone => logs.journal.open(Path::new(journal::USUAL_DIRECTORY)),
        None => {}
    }
    let result = serve(options, clients, logs.level, shutdown).await;
    logs.journal.close(result.as_ref().err());
    result
}

async fn serve(
    options: Options,
    clients: Option<Clients>,
    level: Level,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let listener = TcpListener::bind(options.listen).await.with_context(|| {
        format!(
            "cannot listen on {}; choose another --listen",
            options.listen
        )
    })?;
    let report = describe(&options);
    tracing::info!(
        version = report.version,
        trusted = report.trusted,
        listen = %listener.local_addr()?,
        "agent started"
    );

    let board = Board::default();
    post_identity(&board, &report);
    let mut duties = JoinSet::new();
    let mut trusted_duties = JoinSet::new();
    let mut link = None;
    if let Some((clients, node_name)) = clients.zip(options.node_name) {
        let (events, send_events) = Recorder::new(clients.calls.clone(), node_name.clone());
        duties.spawn(send_events);
        let context = Context {
            namespace: (options.namespace)
                .unwrap_or_else(|| clients.calls.default_namespace().into()),
            node_name,
            clients,
            events,
            board: board.clone(),
            shutdown: shutdown.clone(),
        };
        link = Some(report_on_node(&context, &report, level, &mut duties));
        if options.trusted {
            trusted_duties.spawn(trusted::run(context, options.fence, options.maintenance));
        }
    }
    duties.spawn(handoff::start(&options.root, board.clone(), link)?);
    duties.spawn(chronicle::of_units(board.clone()));
    duties.spawn(http::serve(listener, board));
    duties.spawn(return_freed_memory());

    tokio::select! {
        biased;
        () = shutdown.cancelled() => {}
        Some(end) = duties.join_next() => bail!("a duty ended: {end:?}"),
        Some(end) = trusted_duties.join_next() => bail!("a trusted duty ended: {end:?}"),
    }
    tracing::info!("agent stopping");
    let _ = tokio::time::timeout(SHUTDOWN_LIMIT, trusted_duties.join_next()).await;
    // Every duty has ended before the lock is free for the next agent.
    trusted_duties.shutdown().await;
    duties.shutdown().await;
    Ok(())
}

/// Or the agent would stay as large as its busiest moment: a list of all Nodes, or a storm.
async fn return_freed_memory() {
    loop {
        tokio::time::sleep(TRIM_EVERY).await;
        nodebaton_shim::sys::trim_heap();
    }
}

fn report_on_node(
    context: &Context,
    report: &AgentReport,
    level: Level,
    duties: &mut JoinSet<()>,
) -> handoff::Link {
    let (mirror, node) = watch::channel(None);
    let annotations = Annotations::default();
    annotations.set(names::AGENT_ANNOTATION, Some(report));
    duties.spawn(own_node::follow(
        context.clients.clone(),
        context.node_name.clone(),
        mirror,
    ));
    duties.spawn(annotations.clone().keep_written(
        context.clients.calls.clone(),
        context.node_name.clone(),
        node.clone(),
    ));
    duties.spawn(chronicle::of_node(node.clone()));
    duties.spawn(log_level::follow(context.clone(), node.clone(), level));
    handoff::Link {
        context: context.clone(),
        node,
        annotations,
    }
}

fn describe(options: &Options) -> AgentReport {
    let boot_time = sysinfo::System::boot_time()
        .ok()
        .and_then(|seconds| jiff::Timestamp::from_second(seconds.try_into().ok()?).ok());
    let can_fence = options.trusted && options.fence.has_agents();
    AgentReport::new(
        env!("CARGO_PKG_VERSION"),
        boot_time,
        options.trusted,
        can_fence,
    )
}

fn post_identity(board: &Board, report: &AgentReport) {
    board.post("agent", report);
    let info = opts!("nodebaton_agent_info", "The running agent. Always 1.");
    board
        .metric(IntGaugeVec::new(info, &["version", "trusted"]))
        .with_label_values(&[&report.version, &report.trusted.to_string()])
        .set(1);
}

pub(crate) fn cancel_on_signal() -> std::io::Result<CancellationToken> {
    let token = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, token) = (signal(kind)?, token.clone());
        tokio::spawn(async move {
            signals.recv().await;
            token.cancel();
        });
    }
    Ok(token)
}
