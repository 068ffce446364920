//! The commands of `docs/security.md`, on two hosts that are in use.

use std::fs;

use rds_tests::{Daemon, Traffic, address_pair, run, source};

use super::desk::Desk;
use super::{wait_for_reason, wait_until_up};

/// Follows one section. A block's first line says where it runs, and TOML is each host's next file.
fn follow(heading: &str, desk: &Desk, hosts: &[Daemon; 2]) -> usize {
    let manual = fs::read_to_string(source("docs/security.md")).unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let here = |text: &str| {
        // No address of the manual's may be left, as they are not loopback's.
        let text = text
            .replace("10.0.0.0/24", "127.0.0.0/8")
            .replace("10.0.0.1", &hosts[0].address().to_string())
            .replace("10.0.0.2", &hosts[1].address().to_string());
        assert!(!text.contains(" 10.") && !text.contains("\"10."), "{text}");
        text.replace("-g rdsd", "-g $(id -g)")
    };
    let mut file = None;
    let blocks: Vec<_> = section.split("```").skip(1).step_by(2).collect();
    for block in &blocks {
        let places = match block.split_once('\n').unwrap() {
            ("toml", text) => {
                file = Some(here(text));
                continue;
            }
            ("sh", script) if script.starts_with("# Where the CA is kept") => {
                desk.sh(&here(script));
                continue;
            }
            ("sh", script) if script.starts_with("# On each host") => &hosts[..],
            ("sh", script) if script.starts_with("# On 10.0.0.1\n") => &hosts[..1],
            _ => panic!("where does this run? {block}"),
        };
        for host in places {
            file.iter().for_each(|text| fs::write(host.config_path(), text).unwrap());
            let script = here(&block[3..]).replace("/etc/rdsd", host.folder().to_str().unwrap());
            let (address, socket) = (host.address(), host.socket());
            // With `&&`, a failure on the left would not stop the shell.
            let script = script.replace(" && ", "; ");
            desk.sh(&format!("HOST={address}; export RDSD_SOCKET={}\n{script}", socket.display()));
        }
    }
    blocks.len()
}

#[test]
fn the_commands_secure_two_hosts_move_them_to_a_new_ca_and_revoke_one() {
    let start = |ip| Daemon::builder().listen(ip).config("").start();
    let (desk, hosts) = (Desk::new(), <[_; 2]>::from(address_pair()).map(start));
    let [a, b] = &hosts;
    let streams = [Traffic::start(a, b), Traffic::start(b, a)];
    let issuer = || {
        streams.iter().for_each(Traffic::flows);
        wait_until_up(a, b, true).details.tls.unwrap().peer.issuer
    };
    let table = || run(a.tool("rds-info").arg("--tls"));
    wait_until_up(a, b, false);
    assert!(table().contains(" plain ") && !run(&mut a.tool("rds-info")).contains("TLS"));

    assert_eq!(follow("Set-up", &desk, &hosts), 3);
    let first = issuer();
    assert_eq!(follow("Rollout", &desk, &hosts), 3);
    assert_eq!(issuer(), first);
    assert_eq!(run(a.tool("rds-ctl").args(["get", "tls.plaintext_peers"])), "[]\n");
    assert_eq!(follow("Rotation", &desk, &hosts), 4);
    let second = issuer();
    assert_ne!(second, first);
    let (table, words) = (table(), ["TLS_AES_128_GCM_SHA256", &second]);
    let row = table.lines().last().unwrap();
    assert!(words.iter().all(|word| row.contains(word)), "{table}");
    assert!(run(&mut a.tool("rds-info")).contains(&table));
    streams.into_iter().for_each(|stream| _ = stream.finish());

    assert_eq!(follow("Revocation", &desk, &hosts), 3);
    wait_for_reason(a, "tls_revoked");
}
