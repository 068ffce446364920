//! Sending a trace to the client that asked for it.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;

use rds_ipc::control::{Frame, Reply};

use super::stream::{Input, Stream};
use super::{Services, privileged};
use crate::engine::Credentials;
use crate::links::Trace;

/// Records that are encoded between two turns of the engine.
const BATCH: usize = 64;

/// Goes on until the client hangs up or sends anything. A refusal ends the connection too.
pub(super) async fn serve(
    stream: &Stream,
    services: &Services,
    client: Credentials,
    (peers, tos): (Vec<IpAddr>, Option<u8>),
) -> io::Result<()> {
    let trace = match privileged::trace(services, client, peers, tos) {
        Ok(trace) => trace,
        Err(refusal) => return stream.reply(&Reply::Refused(refusal), &[]).await,
    };
    stream.reply(&Reply::Done, &[]).await?;
    let mut input = Input::default();
    tokio::select! {
        failed = forward(&trace, stream) => failed,
        ended = stream.fill(&mut input) => ended.map(drop),
    }
}

async fn forward(trace: &Trace, stream: &Stream) -> io::Result<()> {
    let mut bytes = Vec::new();
    loop {
        let records = poll_fn(|context| trace.poll_records(BATCH, context.waker())).await;
        bytes.clear();
        records.iter().for_each(|record| Frame::encode_json(record, &mut bytes));
        stream.write(&bytes, &[]).await?;
        tokio::task::yield_now().await;
    }
}
