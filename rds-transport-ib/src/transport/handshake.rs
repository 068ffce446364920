//! Dialling and accepting: what each CM event means for a link.

use rds_proto::DropReason::*;
use rds_proto::cm::{MINORS, PrivateData, Reject, Version};
use rds_proto::transport::{Event, Greeting, LinkId, RdmaInfo};
use rds_proto::{ConnKey, DropReason, Failure, TransportKind};

use super::listener::{scoped, service_port};
use super::{IbTransport, next_token};
use crate::channel::Channel;
use crate::devices::{Built, Devices};
use crate::framing::{Credits, Framing};
use crate::link::{Link, Live, Stage};
use crate::reasons::{self, because};
use crate::settings::Settings;
use crate::verbs::cm::{CmEvent, CmEventKind};
use crate::verbs::dial::Dial;

/// Linux logs a warning when it is given more at once.
const MAX_INITIAL_CREDITS: u32 = 16383;
/// How many peers can be remembered as needing the older version.
const MAX_FALLBACKS: usize = 4096;

impl IbTransport {
    pub(super) fn dial(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        let link = LinkId(next_token());
        let (id, device) = self.bound(link.0, key.local, 0).map_err(because(ConnConnectFail))?;
        let remote = scoped(key.remote, service_port(key.remote), key.local);
        id.resolve_address(remote).map_err(because(IbAddrErr))?;
        self.insert(Link::new(
            link,
            key,
            self.kind,
            Live::new(id, device, Stage::ResolvingAddress),
        ));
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
            let settings = build(live, id, &mut self.devices, wanted, IbPasSetupQpFail)?;
            let credits = credits_in_reply(self.kind, settings, &request);
            let reply = private_data(link.key, version, settings, credits);
            live.id.accept(&reply).map_err(because(IbRdmaAcceptFail))?;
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
        let Some(link) = self.links.get_mut(&event.token) else { return };
        let Ok(live) = &mut link.live else { return };
        let outcome = match (event.kind, live.stage) {
            (CmEventKind::Other, _) => Ok(()),
            (CmEventKind::DeviceRemoval, _) => {
                let device = live.device;
                return self.remove_device(device);
            }
            (CmEventKind::AddrResolved, Stage::ResolvingAddress) => resolve_route(live, link.key),
            (CmEventKind::RouteResolved, Stage::ResolvingRoute) => {
                let old = self.fallbacks.contains(&link.key);
                let proposed = if old { Version::COMPATIBLE } else { Version::CURRENT };
                build(live, link.id, &mut self.devices, self.settings, IbActSetupQpFail).and_then(
                    |settings| {
                        let request = private_data(link.key, proposed, settings, offer(settings));
                        live.stage = Stage::Connecting { proposed };
                        if self.kind == TransportKind::Iwarp {
                            let dial = Dial::start(&live.id, request, self.dials.clone());
                            dial.map(|dial| live.dial = Some(dial))
                        } else {
                            live.id.connect(&request)
                        }
                        .map_err(because(IbRdmaConnectFail))
                    },
                )
            }
            (CmEventKind::Established, Stage::Connecting { .. } | Stage::Accepting { .. }) => {
                let name =
                    self.devices.get(live.device).map(|device| device.context().name.clone());
                establish(link, event, name.unwrap_or_default(), &mut self.events)
            }
            (_, stage) => {
                // A kernel's reject does not say whether the version was the trouble, so the two
                // take turns. As in kernels, only lane 0 falls back: 3.1 had no others.
                if matches!(stage, Stage::Connecting { .. })
                    && reasons::is_consumer_reject(event)
                    && Reject::parse(&event.private_data) == Reject::Incompatible
                    && !self.fallbacks.remove(&link.key)
                    && link.key.tos == 0
                {
                    if self.fallbacks.len() == MAX_FALLBACKS {
                        self.fallbacks.pop_first();
                    }
                    self.fallbacks.insert(link.key);
                }
                Err(reasons::of_cm_event(event, stage))
            }
        };
        if let Err(failure) = outcome {
            link.fail(failure, &mut self.events);
        }
    }
}

fn resolve_route(live: &mut Live, key: ConnKey) -> Result<(), Failure> {
    live.id.set_tos(key.tos).map_err(because(IbSetIbPathFail))?;
    live.stage = Stage::ResolvingRoute;
    live.id.resolve_route().map_err(because(IbResolveRouteFail))
}

/// Makes the queue pair and posts its receives, which iWARP needs before it connects.
fn build(
    live: &mut Live,
    link: LinkId,
    devices: &mut Devices,
    wanted: Settings,
    reason: DropReason,
) -> Result<Settings, Failure> {
    let device = devices.get(live.device).ok_or_else(|| IbUmmod.with("the device is gone"))?;
    let built = live.built.insert(device.build(&live.id, link.0, wanted).map_err(because(reason))?);
    built.queue_pair.post_receives().map_err(because(IbPostRecvFail))?;
    Ok(built.settings)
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
    let Some(Built { queue_pair, settings, limited_by }) = &mut live.built else { return Ok(()) };
    live.dial = None;
    let stage = std::mem::replace(&mut live.stage, Stage::Up);
    if let (Some((flush, _)), true) = (&live.flushed, live.early.is_empty()) {
        return Err(IbConnDropRace.with(format!("ESTABLISHED came after {}", flush.detail)));
    }
    let (peer, version, offered, passive) = match stage {
        Stage::Accepting { request, version } => {
            (request, version, credits_in_reply(link.kind, *settings, &request), true)
        }
        _ => read_reply(event, link.key)
            .map(|reply| (reply, reply.version, offer(*settings), false))?,
    };
    let iwarp = link.kind == TransportKind::Iwarp;
    let framing = framing(*settings, &peer);
    let credits = Credits::new(peer.credits, offered, settings.recv_depth);
    let (route, (local_qp, remote_qp)) = (live.id.route(), queue_pair.numbers());
    link.info = Some(RdmaInfo {
        device,
        service_level: route.service_level,
        local_gid: route.local_gid.to_string(),
        remote_gid: route.remote_gid.to_string(),
        local_qp,
        remote_qp,
        send_depth: settings.send_depth,
        recv_depth: settings.recv_depth,
        fragment_size: framing.fragment_size(),
        credits: credits.limit_sending(),
        version: version.to_string(),
        limited_by: limited_by.take(),
    });
    let channel = live.channel.insert(Channel::new(framing, credits, iwarp && passive));
    if !iwarp {
        queue_pair.shorten_retry_delay();
    } else if !passive {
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
