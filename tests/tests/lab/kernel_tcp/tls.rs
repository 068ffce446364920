//! A kernel in `tls.plaintext_peers`, while the hosts beside it take up TLS.

use std::fs;

use rds_tests::certificates::{Authority, TLS_SECTION};
use rds_tests::lab::v4;
use rds_tests::{Daemon, Traffic, wait_until};

use super::bench::{Bench, real_drops, start};
use super::{all_pass, under_load};

pub fn rollout(bench: &Bench) {
    let (ends, others) = (bench.ends(v4), bench.ends(v4));
    let (mut first, others) = (start(&ends), others.map(|ends| start(&[ends])));
    let streams = [Traffic::start(&first, &others[0]), Traffic::start(&others[1], &first)];
    let (old, new, kernel) = (Authority::new("old"), Authority::new("new"), ends[0].kernel);
    let steps: [(&Authority, &[&Authority], String); 4] = [
        (&old, &[&old], format!("{kernel}/24")),
        (&old, &[&old, &new], kernel.to_string()),
        (&new, &[&old, &new], kernel.to_string()),
        (&new, &[&new], kernel.to_string()),
    ];
    let configure =
        |host: &Daemon, (issuer, trusted, listed): &(&Authority, &[&Authority], String)| {
            let listeners = host.control().report().unwrap().listeners;
            let addresses: Vec<_> = listeners.iter().map(|listener| listener.address).collect();
            issuer.issue(&addresses).trusting(trusted).install(host.folder());
            fs::write(host.config_path(), format!("{TLS_SECTION}plaintext_peers = [{listed:?}]"))
                .unwrap();
            host.control().reload().unwrap();
        };
    let connections = |host: &Daemon| host.control().detailed_report(false).unwrap().connections;

    all_pass(under_load(bench, &mut first, &ends, 5, |first, round| {
        match steps.get(round as usize) {
            Some(step) => others.iter().chain([&*first]).for_each(|host| configure(host, step)),
            None => {
                let to_kernel: Vec<_> =
                    connections(first).into_iter().filter(|c| c.remote == kernel).collect();
                assert_eq!(to_kernel.len(), 2);
                assert!(
                    to_kernel.iter().all(|c| real_drops(c).is_empty() && c.details.tls.is_none()),
                    "{to_kernel:?}"
                );
                // The kernel's new links have to be told from TLS.
                first.restart();
            }
        }
    }));
    streams.into_iter().for_each(|stream| _ = stream.finish());
    for host in &others {
        assert_eq!(connections(host)[0].details.tls.as_ref().unwrap().peer.issuer, "CN=new");
    }

    first.control().set(&["tls.plaintext_peers=[]".into()]).unwrap();
    wait_until("the kernel to be refused on both addresses", || {
        let refused =
            connections(&first).into_iter().filter(|c| c.remote == kernel && c.link.is_none());
        refused.filter(|c| c.drops.contains_key("tls_plain_refused")).count() == 2
    });
    drop(first);
    bench.accepts_others();
}
