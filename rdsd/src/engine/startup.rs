//! Listening at start-up, when a failure stops the daemon instead of being tried again.

use std::time::Duration;

use anyhow::bail;

use super::addresses::served::warn_of_certificate;
use crate::config::{ExtendedConfig, Origin};
use crate::datapath::Context;
use crate::links::Links;
use crate::sockets::Sockets;

/// A daemon that was just killed may hold its ports a moment longer than its lock.
const PORT_TIMEOUT: Duration = Duration::from_millis(300);

pub(super) fn listen(links: &mut Links, cx: &Context) -> anyhow::Result<()> {
    let deadline = cx.clock.now() + PORT_TIMEOUT;
    let served = links.to_serve(&cx.config, []);
    for (&address, &(kind, _)) in &served.addresses {
        while let Err(error) = links.listen(address, kind, &cx.config) {
            if cx.clock.now() > deadline {
                bail!("cannot serve {address} over {kind}: {error}");
            }
            cx.clock.sleep(Duration::from_millis(20));
        }
    }
    for address in served.with_origin(Origin::Found) {
        warn_of_certificate(links.policy(), &served, cx, address);
    }
    links.listeners.set_served(served);
    Ok(())
}

/// A daemon that can serve nothing, and has nobody's sockets to keep, was started by mistake.
pub(super) fn require_a_listener(
    sockets: &Sockets,
    links: &Links,
    config: &ExtendedConfig,
) -> anyhow::Result<()> {
    let waiting = links.listeners.iter().filter_map(|(ip, listener)| {
        let why = listener.waiting.as_ref()?;
        Some((ip, format!("cannot serve {ip} over {}: {why}", listener.kind)))
    });
    let (addresses, problems): (Vec<_>, Vec<_>) = waiting.unzip();
    let expected = sockets.len() > 0 || !config.bonding.groups.is_empty();
    let unknown: Vec<_> = links.unknown_interfaces(config).map(|(_, why)| why).collect();
    // An interface that is there may get its address at any moment.
    let is_hopeful = config.listen.iter().any(|entry| entry.address.is_unspecified())
        || unknown.len() < config.interfaces().count();
    let serves_nothing = problems.len() == links.listeners.iter().count() && !is_hopeful;
    let all = [&problems[..], &unknown].concat();
    if !all.is_empty() && serves_nothing && !expected {
        bail!("{}", all.join("; "));
    }
    // Bonding is about to put its addresses in place, and complains if it cannot.
    for (_, problem) in addresses.into_iter().zip(problems).filter(|(ip, _)| !config.is_bonded(*ip))
    {
        tracing::warn!("{problem}; waiting for it");
    }
    Ok(())
}
