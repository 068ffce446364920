//! Finding the way to a peer: its address, its route, and the lane's class of service.

use rds_proto::DropReason::{ConnConnectFail, IbAddrErr, IbResolveRouteFail, IbSetIbPathFail};
use rds_proto::transport::LinkId;
use rds_proto::{ConnKey, Failure};

use super::IbTransport;
use super::listener::{scoped, service_port};
use crate::link::{Live, Stage};
use crate::reasons::because;
use crate::verbs::path::PathData;
use crate::verbs::resolver::Resolver;

impl IbTransport {
    /// Makes an id that has begun to resolve the peer's address.
    pub(super) fn resolve_address(
        &mut self,
        link: LinkId,
        key: ConnKey,
        stage: Stage,
    ) -> Result<Live, Failure> {
        let (id, device) = self.bound(link.0, key.local, 0).map_err(because(ConnConnectFail))?;
        let remote = scoped(key.remote, service_port(key.remote), key.local);
        id.resolve_address(remote).map_err(because(IbAddrErr))?;
        Ok(Live::new(id, device, stage))
    }

    pub(super) fn resolve_route(
        &mut self,
        link: LinkId,
        key: ConnKey,
        live: &mut Live,
    ) -> Result<(), Failure> {
        // Setting any value, even 0, would override the port's `default_roce_tos`.
        if key.tos != 0 {
            live.id.set_tos(key.tos).map_err(because(IbSetIbPathFail))?;
        }
        live.stage = Stage::ResolvingRoute;
        // A call that has returned must not be taken for one that hangs.
        self.resolutions_returned();
        let resolver = match &mut self.resolver {
            Some(resolver) => resolver,
            none => {
                let started = Resolver::start(self.lib, self.calls.clone());
                none.insert(started.map_err(because(IbResolveRouteFail))?)
            }
        };
        resolver.resolve(link.0, &live.id).map_err(because(IbResolveRouteFail))
    }

    pub(super) fn resolutions_returned(&mut self) {
        while let Some((token, outcome)) = self.resolver.as_mut().and_then(Resolver::returned) {
            if let (Err(error), Some(link)) = (outcome, self.links.get_mut(&token)) {
                link.fail(IbResolveRouteFail.with(error), &mut self.events);
            }
        }
    }
}

/// The path that a lane needs in place of the one that was resolved. As in Linux, its service level
/// is the low four bits of its ToS. Lane 0 keeps what the administrator or subnet manager chose.
pub fn lane_path(live: &Live, key: ConnKey) -> Option<PathData> {
    live.id.path_on(key.tos & 0xf).filter(|_| key.tos != 0)
}
