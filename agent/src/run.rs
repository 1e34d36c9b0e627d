//! `nodebaton agent`: starts the duties, and ends when one of them does.

mod options;
#[cfg(test)]
mod reference;
mod trusted;

use std::{path::Path, time::Duration};

use anyhow::{Context as _, bail};
use nodebaton_k8s::{Clients, Namespace, own_node};
use nodebaton_proto::{names::REBOOT_ANNOTATION, report::AgentReport};
use nodebaton_system::{
    journal,
    logs::{self, Level, Logs},
    node_lock,
    shutdown::cancel_on_signal,
};
use prometheus::{IntGaugeVec, opts};
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

pub(crate) use self::options::Options;
use crate::{
    fence::heartbeat::{Follower, Heartbeats},
    handoff,
    maintenance::reboot::relay::Relay,
    runtime::{self, Context},
    telemetry::{
        annotations::Annotations, events::Recorder, http, log_level, observers, registry::Registry,
    },
};

/// How long a duty may take to give up its Lease and claims.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);
const TRIM_EVERY: Duration = Duration::from_secs(10);

pub(crate) fn run(options: Options) -> anyhow::Result<()> {
    let logs = logs::start(&options.logs);
    runtime::block_on(lock_and_serve(options, logs))
}

async fn lock_and_serve(options: Options, logs: Logs) -> anyhow::Result<()> {
    let shutdown = cancel_on_signal()?;
    let clients = match options.standalone {
        true => None,
        false => Some(Clients::from_environment().await?),
    };
    let acquire = node_lock::acquire(&options.root, "agent");
    let Some(lock) = shutdown.run_until_cancelled(acquire).await else {
        return Ok(());
    };
    // It also gives the journal one writer.
    let _lock = lock?;
    match &options.journal_dir {
        Some(dir) => logs.journal.create(dir),
        // Where this is missing, so is the mount, and a journal would not outlive the container.
        None if !options.standalone => logs.journal.open(Path::new(journal::DEFAULT_DIRECTORY)),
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
    let address = options.listen;
    let listener = http::listen(address)
        .with_context(|| format!("cannot listen on {address}; choose another --listen"))?;
    let report = agent_report(&options);
    tracing::info!(
        version = report.version,
        trusted = report.trusted,
        listen = %listener.local_addr()?,
        "agent started"
    );

    let registry = Registry::default();
    publish_identity(&registry, &report);
    let mut duties = JoinSet::new();
    // These end by themselves once the agent is told to stop.
    let mut finishing = JoinSet::new();
    let mut link = None;
    if let Some((clients, node_name)) = clients.zip(options.node_name) {
        let (events, send_events) = Recorder::new(clients.calls.clone(), node_name.clone());
        duties.spawn(send_events);
        let context = Context {
            namespace: Namespace {
                name: (options.namespace)
                    .unwrap_or_else(|| clients.calls.default_namespace().into()),
                clients: clients.clone(),
            },
            node_name,
            clients,
            events,
            registry: registry.clone(),
            shutdown: shutdown.clone(),
        };
        let node_link = link.insert(spawn_node_tasks(&context, level, &mut duties));
        let heartbeats = Heartbeats::default();
        let follower = Follower {
            heartbeats: heartbeats.clone(),
            node_name: context.node_name.clone(),
            node: node_link.node.clone(),
            namespace: context.namespace.clone(),
            root: options.root.clone(),
            annotations: node_link.annotations.clone(),
            report,
        };
        duties.spawn(follower.start(&options.heartbeat, &registry));
        match options.maintenance.reboots {
            true => drop(
                duties.spawn(
                    Relay {
                        client: context.clients.calls.clone(),
                        node_name: context.node_name.clone(),
                        node: node_link.node.clone(),
                        annotations: node_link.annotations.clone(),
                        root: options.root.clone(),
                    }
                    .run(),
                ),
            ),
            false => node_link.annotations.set(REBOOT_ANNOTATION, None::<&()>),
        }
        if options.trusted {
            finishing.spawn(trusted::run(
                context,
                options.fence,
                (options.heartbeat, heartbeats),
                options.maintenance,
            ));
        }
    }
    let state_dir = (options.journal_dir).unwrap_or_else(|| journal::DEFAULT_DIRECTORY.into());
    duties.spawn(handoff::start(
        &options.root,
        &state_dir,
        registry.clone(),
        link,
        &mut finishing,
    )?);
    duties.spawn(observers::log_unit_changes(registry.clone()));
    duties.spawn(http::serve(listener, registry, options.public_status));
    duties.spawn(return_freed_memory());

    tokio::select! {
        biased;
        () = shutdown.cancelled() => {}
        Some(end) = duties.join_next() => bail!("a duty ended: {end:?}"),
        Some(end) = finishing.join_next() => bail!("a duty ended: {end:?}"),
    }
    tracing::info!("agent stopping");
    let all_ended = async { while finishing.join_next().await.is_some() {} };
    let _ = tokio::time::timeout(SHUTDOWN_LIMIT, all_ended).await;
    // Every duty has ended before the lock is free for the next agent.
    finishing.shutdown().await;
    duties.shutdown().await;
    Ok(())
}

/// Otherwise the agent stays as large as at its busiest, as during a list of all Nodes.
async fn return_freed_memory() {
    loop {
        tokio::time::sleep(TRIM_EVERY).await;
        nodebaton_lockdir::sys::trim_heap();
    }
}

fn spawn_node_tasks(context: &Context, level: Level, duties: &mut JoinSet<()>) -> handoff::Link {
    let (mirror, node) = watch::channel(None);
    let annotations = Annotations::default();
    let (clients, events, name) = (&context.clients, &context.events, &context.node_name);
    duties.spawn(own_node::follow(clients.clone(), name.clone(), mirror));
    let writer = annotations.clone();
    duties.spawn(writer.write_changes(clients.calls.clone(), name.clone(), node.clone()));
    duties.spawn(observers::log_node_changes(node.clone()));
    duties.spawn(log_level::follow(
        events.clone(),
        name.clone(),
        node.clone(),
        level,
    ));
    handoff::Link {
        node_name: name.clone(),
        clients: clients.clone(),
        events: events.clone(),
        node,
        annotations,
        shutdown: context.shutdown.clone(),
    }
}

fn agent_report(options: &Options) -> AgentReport {
    let boot_time = sysinfo::System::boot_time()
        .ok()
        .and_then(|seconds| jiff::Timestamp::from_second(seconds.try_into().ok()?).ok());
    let can_fence = options.trusted && options.fence.has_agents();
    let version = env!("CARGO_PKG_VERSION");
    AgentReport::new(version, boot_time, options.trusted, can_fence)
}

fn publish_identity(registry: &Registry, report: &AgentReport) {
    registry.set_status("agent", report);
    let info = opts!(
        "nodebaton_agent_info",
        "Always 1. Its labels describe the running agent."
    );
    registry
        .metric(IntGaugeVec::new(info, &["version", "trusted"]))
        .with_label_values(&[&report.version, &report.trusted.to_string()])
        .set(1);
}
