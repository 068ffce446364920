//! Dialling and accepting: what each CM event means for a link.

use rds_proto::DropReason::*;
use rds_proto::cm::{MINORS, PrivateData, Version};
use rds_proto::transport::{Event, Greeting, LinkId, RdmaInfo};
use rds_proto::{ConnKey, Failure, TransportKind};

use super::route::lane_path;
use super::{IbTransport, next_token};
use crate::channel::Channel;
use crate::devices::{Built, Device, Devices, Peer};
use crate::framing::{Credits, Framing};
use crate::link::{Link, Live, Stage};
use crate::reasons::{self, because};
use crate::settings::Settings;
use crate::verbs::cm::{CmEvent, CmEventKind};
use crate::verbs::dial::Dial;

/// Linux logs a warning when it is given more at once.
const MAX_INITIAL_CREDITS: u32 = 16383;

impl IbTransport {
    pub(super) fn dial(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        let link = LinkId(next_token());
        let live = self.resolve_address(link, key, Stage::ResolvingAddress)?;
        self.insert(Link::new(link, key, self.kind, live));
        Ok(link)
    }

    pub(super) fn answer(&mut self, id: LinkId) -> Result<(), Failure> {
        let Some(link) = self.links.get_mut(&id.0) else { return Ok(()) };
        let live = link.live.as_mut().map_err(|failure| failure.clone())?;
        let Stage::Requested { request, version } = live.stage else { return Ok(()) };
        let accepted = (|| {
            // The peer's size is known already, so no buffer need be larger than that.
            let fragment_size = framing(self.settings, &request).fragment_size();
            let wanted = Settings { fragment_size, ..self.settings };
            let (device, peer) = (device(&mut self.devices, live)?, peer(self.kind, &request));
            let built =
                device.build(&live.id, id.0, wanted, peer).map_err(because(IbPasSetupQpFail))?;
            let Built { queue_pair, settings, .. } = live.built.insert(built);
            queue_pair.post_receives().map_err(because(IbPostRecvFail))?;
            if self.kind == TransportKind::Ib {
                queue_pair.activate().map_err(because(IbPasSetupQpFail))?;
            }
            let credits = credits_in_reply(self.kind, *settings, &request);
            let reply = private_data(link.key, version, *settings, credits);
            live.id.accept(queue_pair.number(), &reply).map_err(because(IbRdmaAcceptFail))?;
            live.stage = Stage::Accepting { request, version };
            Ok(())
        })();
        accepted.map_err(|failure| link.fail(failure, &mut self.events))
    }

    pub(super) fn dials_returned(&mut self) {
        for link in self.links.values_mut() {
            let dial = link.live.as_ref().ok().and_then(|live| live.dial.as_ref());
            if let Some(Err(error)) = dial.and_then(Dial::outcome) {
                // An adapter would report this one as an event.
                let refused = error.errno() == libc::ECONNREFUSED;
                let reason = if refused { IbRejectedEvent } else { IbRdmaConnectFail };
                link.fail(reason.with(error), &mut self.events);
            }
        }
    }

    pub(super) fn link_event(&mut self, event: &CmEvent) {
        if let Some(live) = self.abandoned.remove(&event.token) {
            return live.id.disconnect();
        }
        // Out of the table, it can be handled with the whole transport at hand.
        let Some(mut link) = self.links.remove(&event.token) else { return };
        let removed = link.live.as_ref().ok().filter(|_| event.kind == CmEventKind::DeviceRemoval);
        let removed = removed.map(|live| live.device);
        if let Err(failure) = self.advance(&mut link, event) {
            link.fail(failure, &mut self.events);
        }
        self.links.insert(event.token, link);
        removed.into_iter().for_each(|device| self.remove_device(device));
    }

    fn advance(&mut self, link: &mut Link, event: &CmEvent) -> Result<(), Failure> {
        let (id, key) = (link.id, link.key);
        let Ok(live) = &mut link.live else { return Ok(()) };
        match (event.kind, live.stage) {
            (CmEventKind::Other | CmEventKind::DeviceRemoval, _) => Ok(()),
            (CmEventKind::AddrResolved, Stage::ResolvingAddress) => {
                self.resolve_route(id, key, live)
            }
            (CmEventKind::RouteResolved, Stage::ResolvingRoute) => match lane_path(live, key) {
                Some(path) => {
                    *live = self.resolve_address(id, key, Stage::ResolvingAgain { path })?;
                    Ok(())
                }
                None => self.send_request(id, key, live),
            },
            (CmEventKind::AddrResolved, Stage::ResolvingAgain { path }) => {
                live.stage = Stage::SettingPath;
                live.id.set_path(path).map_err(because(IbSetIbPathFail))
            }
            (CmEventKind::RouteResolved, Stage::SettingPath) => self.send_request(id, key, live),
            (CmEventKind::Response, Stage::Connecting { .. })
            | (CmEventKind::Established, Stage::Connecting { .. } | Stage::Accepting { .. }) => {
                let device = device(&mut self.devices, live)?;
                if event.kind == CmEventKind::Response {
                    confirm(live, device, peer(self.kind, &read_reply(event, key)?))?;
                }
                establish(link, event, device.context().name.clone(), &mut self.events)
            }
            (_, stage) => {
                if let Stage::Connecting { proposed, .. } = stage
                    && reasons::is_reject_without_data(event)
                {
                    self.versions.rejected_without_data(key, proposed);
                }
                Err(reasons::of_cm_event(event, stage))
            }
        }
    }

    fn send_request(&mut self, link: LinkId, key: ConnKey, live: &mut Live) -> Result<(), Failure> {
        let iwarp = self.kind == TransportKind::Iwarp;
        let peer = if iwarp { Peer::Rdsd } else { Peer::Unknown };
        let built = device(&mut self.devices, live)?.build(&live.id, link.0, self.settings, peer);
        let built = live.built.insert(built.map_err(because(IbActSetupQpFail))?);
        let (proposed, credits) = (self.versions.propose(key), offer(built.settings));
        let request = private_data(key, proposed, built.settings, credits);
        live.stage = Stage::Connecting { proposed, credits };
        if iwarp {
            // The peer can send as soon as it has accepted.
            built.queue_pair.post_receives().map_err(because(IbPostRecvFail))?;
            Dial::start(&live.id, request, self.calls.clone()).map(|dial| live.dial = Some(dial))
        } else {
            live.id.connect(built.queue_pair.number(), &request)
        }
        .map_err(because(IbRdmaConnectFail))
    }
}

fn device<'a>(devices: &'a mut Devices, live: &Live) -> Result<&'a mut Device, Failure> {
    devices.get(live.device).ok_or_else(|| IbUmmod.with("the device is gone"))
}

/// No kernel speaks iWARP.
fn peer(kind: TransportKind, theirs: &PrivateData) -> Peer {
    if kind == TransportKind::Ib && theirs.rdsd_fragment.is_none() {
        Peer::Kernel
    } else {
        Peer::Rdsd
    }
}

/// On InfiniBand and RoCE: makes the queue pair ready for the peer that has accepted, and only then
/// tells the peer that it can send.
fn confirm(live: &mut Live, device: &Device, peer: Peer) -> Result<(), Failure> {
    let Some(built) = &mut live.built else { return Ok(()) };
    device.fit(built, peer);
    built.queue_pair.post_receives().map_err(because(IbPostRecvFail))?;
    built.queue_pair.activate().map_err(because(IbActSetupQpFail))?;
    live.id.establish().map_err(because(IbConnectErr))
}

fn framing(settings: Settings, peer: &PrivateData) -> Framing {
    let packed = |size: u32| Framing::Packed { size: size.min(settings.fragment_size) };
    peer.rdsd_fragment.map_or(Framing::Kernel, packed)
}

fn offer(settings: Settings) -> u32 {
    settings.recv_depth.min(MAX_INITIAL_CREDITS)
}

/// A peer that offers no credits relies on retries, which iWARP lacks.
fn credits_in_reply(kind: TransportKind, settings: Settings, request: &PrivateData) -> u32 {
    if request.credits > 0 || kind == TransportKind::Iwarp { offer(settings) } else { 0 }
}

fn private_data(key: ConnKey, version: Version, settings: Settings, credits: u32) -> Vec<u8> {
    PrivateData {
        sender: key.local,
        receiver: key.remote,
        version,
        minors: MINORS,
        tos: key.tos,
        ack: 0,
        credits,
        rdsd_fragment: Some(settings.fragment_size),
    }
    .encode()
}

fn read_reply(event: &CmEvent, key: ConnKey) -> Result<PrivateData, Failure> {
    let unusable = |why: String| IbConnectErr.with(format!("the peer accepted, but {why}"));
    let reply = PrivateData::parse(&event.private_data, key.local.is_ipv6());
    let reply = reply.map_err(|error| unusable(error.to_string()))?;
    if reply.version.major != Version::CURRENT.major && reply.version != Version::COMPATIBLE {
        return Err(unusable(format!("with version {}", reply.version)));
    }
    Ok(reply)
}

fn establish(
    link: &mut Link,
    event: &CmEvent,
    device: String,
    events: &mut Vec<Event>,
) -> Result<(), Failure> {
    let Ok(live) = &mut link.live else { return Ok(()) };
    let Some(Built { queue_pair, settings, limited_by, .. }) = &mut live.built else {
        return Ok(());
    };
    live.dial = None;
    let stage = std::mem::replace(&mut live.stage, Stage::Up);
    if let (Some((flush, _)), true) = (&live.flushed, live.early.is_empty()) {
        return Err(IbConnDropRace.with(format!("ESTABLISHED came after {}", flush.detail)));
    }
    let (peer, version, offered, passive) = match stage {
        Stage::Accepting { request, version } => {
            (request, version, credits_in_reply(link.kind, *settings, &request), true)
        }
        Stage::Connecting { credits, .. } => {
            read_reply(event, link.key).map(|reply| (reply, reply.version, credits, false))?
        }
        _ => return Err(reasons::of_cm_event(event, stage)),
    };
    let iwarp = link.kind == TransportKind::Iwarp;
    let framing = framing(*settings, &peer);
    let credits = Credits::new(peer.credits, offered, settings.recv_depth);
    let route = live.id.route();
    link.info = Some(RdmaInfo {
        device,
        service_level: route.service_level,
        local_gid: route.local_gid.to_string(),
        remote_gid: route.remote_gid.to_string(),
        local_qp: queue_pair.number(),
        remote_qp: queue_pair.peer_number(),
        send_depth: settings.send_depth,
        recv_depth: settings.recv_depth,
        fragment_size: framing.fragment_size(),
        credits: credits.limit_sending(),
        version: version.to_string(),
        limited_by: limited_by.take(),
    });
    let channel = live.channel.insert(Channel::new(framing, credits, iwarp && passive));
    if iwarp && !passive {
        // This frees the other side to send, whether or not the daemon has anything to say.
        channel.send_empty(queue_pair)?;
    }
    let greeting = match framing {
        Framing::Kernel => Greeting::Kernel { ack: peer.ack },
        Framing::Packed { .. } => Greeting::Rdsd,
    };
    events.push(Event::Established { link: link.id, greeting });
    for buffer in std::mem::take(&mut live.early) {
        channel.receive(queue_pair, buffer, &mut link.inbox)?;
    }
    link.settle(events);
    Ok(())
}
