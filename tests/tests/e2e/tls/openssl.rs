//! Files that OpenSSL made, and OpenSSL as the client.

use std::fs;
use std::net::IpAddr;

use rds_proto::wire::TCP_PORT;
use rds_tests::certificates::TLS_SECTION;
use rds_tests::{Daemon, Process, address, address_pair, shell, wait_for};

use super::desk::Desk;
use super::{configure, connections, reload, try_reload, wait_for_reason, wait_until_up};
use crate::support::{address_of, receive};

const RSA: &str = "genrsa 2048";
const P256: &str = "ecparam -name prime256v1 -genkey";

/// `root.pem`, and below it `middle.pem`, which issues.
fn company(key: &str) -> Desk {
    let desk = Desk::new();
    desk.sh(&format!(
        "openssl {key} >root.key; openssl {key} >middle.key
        openssl req -x509 -key root.key -subj /DC=com/DC=example/CN=root >root.pem
        openssl req -x509 -key middle.key -subj /CN=middle -CA root.pem -CAkey root.key >middle.pem"
    ));
    desk
}

/// Makes `IP.key` with the OpenSSL command `key`, and `IP.pem` with these extensions.
fn issue(desk: &Desk, ip: IpAddr, key: &str, extensions: &str) {
    fs::write(desk.path().join("extensions"), extensions).unwrap();
    let option = if extensions.is_empty() { "" } else { "-extfile extensions" };
    desk.sh(&format!(
        "openssl {key} >{ip}.key
        openssl req -new -key {ip}.key -subj /CN={ip} |
            openssl x509 -req -CA middle.pem -CAkey middle.key {option} >{ip}.pem"
    ));
}

fn install(desk: &Desk, daemon: &Daemon, ca: &str) {
    let (ip, to) = (daemon.address(), daemon.folder().display());
    desk.sh(&format!(
        "cat {ip}.pem middle.pem >{to}/host.pem; install -m 600 {ip}.key {to}/host.key
        cp {ca} {to}/ca.pem"
    ));
}

fn start(desk: &Desk, ip: IpAddr, key: &str, more: &str) -> Daemon {
    issue(desk, ip, key, &format!("subjectAltName=DNS:host.example,IP:{ip}\n{more}"));
    let builder = Daemon::builder().listen(ip).set("reconnect.timeout", "10min");
    let mut daemon = builder.config(TLS_SECTION).stopped();
    install(desk, &daemon, "root.pem");
    daemon.launch();
    daemon
}

/// Gives `daemon` a list in which `ca` revokes `name`. With no `crlnumber`, it is of version 1.
fn revoke(desk: &Desk, ca: &str, name: &str, daemon: &Daemon) {
    desk.sh(&format!(
        "printf '[ca]\\ndefault_ca=it\\n[it]\\ndatabase=index\\ndefault_md=sha256\\n' >ca.cnf
        touch index; ca() {{ openssl ca -config ca.cnf -cert {ca}.pem -keyfile {ca}.key \"$@\"; }}
        ca -revoke {name}.pem; ca -gencrl -crldays 7 >{}/crl.pem",
        daemon.folder().display()
    ));
}

#[track_caller]
fn exchange(a: &Daemon, b: &Daemon) {
    for (from, to) in [(a, b), (b, a)] {
        let (sender, reader) = (from.bind(0), to.bind(0));
        sender.send_to(b"hello", address_of(&reader)).unwrap();
        assert_eq!(receive(&reader), b"hello");
        wait_until_up(from, to, true);
    }
}

/// Starts `s_client` from `ip`. It runs until the daemon closes the link.
fn s_client(desk: &Desk, ip: IpAddr, daemon: &Daemon, options: &str) -> Process {
    let to = daemon.address();
    let script = format!(
        "exec stdbuf -o0 openssl s_client -connect {to}:{TCP_PORT} -bind {ip}:0 -CAfile root.pem \
             -verify_ip {to} -verify_return_error -ign_eof {options}"
    );
    Process::spawn(shell(&script).current_dir(desk.path()))
}

#[test]
fn each_kind_of_key_works_in_each_encoding_below_an_intermediate_ca() {
    let keys = [
        (RSA, "PRIVATE KEY", "extendedKeyUsage=serverAuth"),
        ("genrsa -traditional 2048", "RSA PRIVATE KEY", "extendedKeyUsage=clientAuth"),
        (P256, "EC PARAMETERS", "keyUsage=critical,digitalSignature"),
        ("ecparam -name secp521r1 -genkey -noout", "EC PRIVATE KEY", ""),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384", "PRIVATE KEY", ""),
        ("genpkey -algorithm ed25519", "PRIVATE KEY", "basicConstraints=CA:FALSE"),
    ];
    for ca_key in [RSA, P256] {
        let desk = company(ca_key);
        // Each is the server of one link, and the client of another.
        let mut addresses = [(); 8].map(|()| address());
        addresses.sort();
        let [first, last] = [0, 7].map(|n| start(&desk, addresses[n], P256, ""));
        for (&ip, (key, label, more)) in addresses[1..].iter().zip(keys) {
            let host = start(&desk, ip, key, more);
            assert_eq!(desk.sh(&format!("head -1 {ip}.key")), format!("-----BEGIN {label}-----\n"));
            exchange(&first, &host);
            exchange(&host, &last);
        }
    }
}

#[test]
fn a_chain_can_be_written_from_the_root_down() {
    let (desk, (lower, higher)) = (company(P256), address_pair());
    let [a, b] = [lower, higher].map(|ip| start(&desk, ip, P256, ""));
    desk.sh(&format!("cat root.pem middle.pem {lower}.pem >{}/host.pem", a.folder().display()));
    reload(&a);
    exchange(&a, &b);
}

#[test]
fn an_intermediate_can_be_the_only_ca_and_its_list_revokes() {
    let desk = company(P256);
    let (lower, higher) = address_pair();
    let [a, b] = [lower, higher].map(|ip| start(&desk, ip, P256, ""));
    revoke(&desk, "middle", &higher.to_string(), &a);
    install(&desk, &a, "middle.pem");
    reload(&a);
    exchange(&a, &b);
    configure(&a, "crl = 'crl.pem'");
    reload(&a);
    wait_for_reason(&a, "tls_revoked");
}

#[test]
fn a_revoked_intermediate_vouches_for_nobody_even_if_it_is_among_the_cas() {
    for trusted in ["root.pem", "root.pem middle.pem"] {
        let (desk, (lower, higher)) = (company(P256), address_pair());
        let [a, b] = [lower, higher].map(|ip| start(&desk, ip, P256, ""));
        exchange(&a, &b);
        desk.sh(&format!("cat {trusted} >{}/ca.pem", a.folder().display()));
        revoke(&desk, "root", "middle", &a);
        configure(&a, "crl = 'crl.pem'");
        reload(&a);
        assert!(wait_for_reason(&a, "tls_revoked").was_up);
    }
}

#[test]
fn usual_mistakes_with_openssl_are_named() {
    let (desk, ip) = (company(P256), address());
    let daemon = start(&desk, ip, P256, "");
    let named = format!("subjectAltName=IP:{ip}\n");
    for (extensions, after, complaint) in [
        (String::new(), "", "version 1"),
        (format!("subjectAltName=DNS:{ip}"), "", "subjectAltName"),
        (format!("{named}basicConstraints=CA:TRUE"), "", "CA"),
        (named.clone(), "pkey -aes128 -passout pass:secret", "passphrase"),
        (named.clone(), "ec -aes128 -passout pass:secret", "passphrase"),
        (named.clone(), "pkey -outform DER", "PEM"),
    ] {
        issue(&desk, ip, P256, &extensions);
        if !after.is_empty() {
            desk.sh(&format!("openssl {after} -in {ip}.key -out next; mv next {ip}.key"));
        }
        install(&desk, &daemon, "root.pem");
        let finished = try_reload(&daemon);
        assert!(!finished.status.success() && finished.stderr.contains(complaint), "{finished}");
    }
}

#[test]
fn s_client_completes_the_handshake_only_with_a_hosts_certificate_and_tls_1_3() {
    let (desk, (client, server)) = (company(RSA), address_pair());
    let daemon = start(&desk, server, RSA, "");
    issue(&desk, client, P256, &format!("subjectAltName=IP:{client}"));
    let own = format!("-cert {client}.pem -key {client}.key -cert_chain middle.pem");
    for (options, reason) in
        [("", "tls_bad_certificate"), (&format!("{own} -tls1_2"), "tls_handshake")]
    {
        let finished = s_client(&desk, client, &daemon, options).wait();
        assert!(!finished.status.success() && finished.stderr.contains("alert"), "{finished}");
        wait_for_reason(&daemon, reason);
    }
    assert!(connections(&daemon).is_empty());

    let accepted = s_client(&desk, client, &daemon, &own);
    for line in ["Verification: OK", "New, TLSv1.3", "New Session Ticket arrived"] {
        accepted.wait_for_output(line);
    }
    // Only a peer that is authenticated makes a connection.
    assert_eq!(wait_for("a connection", || connections(&daemon).pop()).remote, client);
}
