//! Passing what the thread that watches addresses finds on to the engine.

use tokio::sync::watch;

use super::limits::THREAD_ADVICE;
use crate::bonding::{Bonding, Notice};
use crate::config::HostAddresses;
use crate::engine::{AddressChange, Engine, Handle};

impl Handle {
    /// Starts to watch the host's addresses, and to bond those that are configured.
    pub fn follow_addresses(&self) {
        let (bonding, mut notices) = match self.with(|engine| Bonding::start(engine.config())) {
            Ok(started) => started,
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                return tracing::warn!(
                    "cannot watch or bond addresses, as no thread can be started; {THREAD_ADVICE}"
                );
            }
            Err(error) => {
                return tracing::warn!(
                    "cannot watch or bond addresses, as netlink failed: {error}"
                );
            }
        };
        let (handle, mut addresses) = (self.clone(), bonding.addresses());
        self.with(|engine| engine.on_reconfigure(move |config| bonding.configure(config)));
        self.take_addresses(&mut addresses);
        tokio::task::spawn_local(async move {
            loop {
                tokio::select! {
                    biased;
                    Ok(()) = addresses.changed() => handle.take_addresses(&mut addresses),
                    Some(notice) = notices.recv() => handle.with(|engine| pass_on(engine, notice)),
                    else => break,
                }
            }
        });
    }

    fn take_addresses(&self, addresses: &mut watch::Receiver<Option<HostAddresses>>) {
        let latest = addresses.borrow_and_update().clone();
        if let Some(latest) = latest {
            self.with(|engine| engine.set_host_addresses(latest));
        }
    }
}

fn pass_on(engine: &mut Engine, notice: Notice) {
    match notice {
        Notice::Groups(groups) => engine.set_bonding_groups(groups),
        Notice::Device { name, change } => engine.bonded_port_changed(name, change),
        // The move waits until `done` is dropped, which is after the links have been closed.
        Notice::Leaving { address, failure, done: _done } => {
            engine.address_changed(address, AddressChange::Leaving(failure));
        }
        Notice::Lost { address, detail } => {
            engine.address_changed(address, AddressChange::Lost(detail));
        }
        Notice::Arrived(address) => engine.address_changed(address, AddressChange::Arrived),
    }
}
