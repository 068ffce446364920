//! `rds-ctl certs`, with OpenSSL as the judge of what it makes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};
use rds_tests::source;

use super::desk::Desk;

const DAY: u32 = 24 * 3600;
const P256: &str = "ecparam -name prime256v1 -genkey";
const USAGE: &str = "-addext keyUsage=critical,keyCertSign,cRLSign";

impl Desk {
    fn with_ca() -> Self {
        let desk = Self::new();
        desk.sh("rds-ctl certs ca");
        desk
    }

    /// With a CA whose key is from the OpenSSL command `key`, and certificate from `req options`.
    fn with_openssl_ca(key: &str, options: &str) -> Self {
        let desk = Self::new();
        desk.sh(&format!("openssl {key} >ca.key"));
        desk.sh(&format!("openssl req -x509 -key ca.key -days 400 -out ca.pem {options}"));
        desk
    }

    /// Asserts that `rds-ctl certs arguments` fails so, and changes no file.
    #[track_caller]
    fn refuses(&self, arguments: &str, code: i32, complaint: &str) {
        let before = self.files();
        let finished = self.run(&format!("rds-ctl certs {arguments}"));
        let as_wanted = finished.status.code() == Some(code) && finished.stderr.contains(complaint);
        assert!(as_wanted && finished.stdout.is_empty(), "wanted {complaint:?}: {finished}");
        assert_eq!(self.files(), before);
    }

    fn files(&self) -> BTreeMap<PathBuf, Option<String>> {
        let paths = fs::read_dir(self.path()).unwrap().map(|entry| entry.unwrap().path());
        let text = |path: &Path| path.is_file().then(|| fs::read_to_string(path).ok()).flatten();
        paths.map(|path| (path.clone(), text(&path))).collect()
    }

    /// Asserts that OpenSSL accepts a certificate for both ends of a link.
    #[track_caller]
    fn accepts(&self, arguments: &str) {
        for purpose in ["sslserver", "sslclient"] {
            self.sh(&format!("openssl verify -x509_strict -purpose {purpose} {arguments}"));
        }
    }

    #[track_caller]
    fn rejects(&self, arguments: &str, why: &str) {
        let finished = self.run(&format!("openssl verify -x509_strict {arguments}"));
        assert!(!finished.status.success() && finished.stderr.contains(why), "{finished}");
    }

    #[track_caller]
    fn assert_days(&self, file: &str, days: u32) {
        let lasts = |seconds| self.run(&format!("openssl x509 -in {file} -checkend {seconds}"));
        let verdicts = [days * DAY - DAY / 2, days * DAY + 1].map(|s| lasts(s).status.success());
        assert_eq!(verdicts, [true, false], "{file}");
    }
}

fn against(list: &str, certificate: &str) -> String {
    format!("-CAfile ca.pem -crl_check -CRLfile {list} {certificate}")
}

#[test]
fn the_manuals_commands_make_what_openssl_accepts() {
    let manual = fs::read_to_string(source("docs/tools.md")).unwrap();
    let section = manual.split_once("### Certificates").unwrap().1;
    let desk = Desk::new();
    desk.sh(&format!("umask 0\n{}", section.split("```").nth(1).unwrap().trim_start_matches("sh")));
    let modes = "10.0.0.1.key 600\n10.0.0.1.pem 644\nca.key 600\nca.pem 644\ncrl-1.pem 644\n\
                 db.key 600\ndb.pem 644\n";
    assert_eq!(desk.sh("LC_ALL=C ls -A | xargs stat -c '%n %a'"), modes);

    for address in ["10.0.0.1", "fd00::1"] {
        desk.accepts(&format!("-verify_ip {address} {}", against("crl-1.pem", "10.0.0.1.pem")));
    }
    desk.rejects("-CAfile ca.pem -verify_ip 10.0.0.2 10.0.0.1.pem", "IP address mismatch");
    desk.accepts("-CAfile ca.pem -verify_ip 10.0.0.2 db.pem");
    desk.rejects(&against("crl-1.pem", "db.pem"), "certificate revoked");
    desk.accepts(&format!("-attime $(($(date +%s) - 1800)) {}", against("crl-1.pem", "10.*.pem")));
    let public_key = desk.sh("openssl pkey -in db.key -pubout");
    assert_eq!(desk.sh("openssl x509 -in db.pem -noout -pubkey"), public_key);
    let usage = desk.sh("openssl x509 -in db.pem -noout -ext extendedKeyUsage");
    assert!(usage.contains("Server Authentication, TLS Web Client Authentication"), "{usage}");
    desk.assert_days("ca.pem", 3650);
    desk.assert_days("db.pem", 365);
}

#[test]
fn the_output_is_a_configuration_whatever_the_folder_is_called() {
    let desk = Desk::new();
    let made = desk.sh(r#"dir=$'new/it\'s "é" \\ #'
        rds-ctl certs ca --dir "$dir" >&2
        rds-ctl certs revoke --renew --dir "$dir" >&2
        rds-ctl certs --dir "$dir" host ::ffff:127.0.0.1 ::1 127.0.0.1 | tee rdsd.toml"#);
    assert!(made.starts_with("# For 127.0.0.1, ::1, valid until 2"), "{made}");
    desk.sh("rdsd --config rdsd.toml --check-config");
    let read = desk.sh(r#"python3 -c 'import tomllib
for pair in tomllib.load(open("rdsd.toml", "rb"))["tls"].items(): print(*pair)'"#);
    let dir = format!(r#"{}/new/it's "é" \ #"#, desk.path().display());
    let wanted = format!(
        "certificate {dir}/127.0.0.1.pem\nkey {dir}/127.0.0.1.key\n\
         ca {dir}/ca.pem\ncrl {dir}/crl-1.pem\n"
    );
    assert_eq!(read, wanted);
}

#[test]
fn an_old_and_a_new_ca_share_a_file() {
    let desk = Desk::with_ca();
    desk.sh("rds-ctl certs host ::1 --name old; rds-ctl certs ca --dir new");
    let subject = |file| desk.sh(&format!("openssl x509 -in {file} -noout -subject"));
    assert_ne!(subject("ca.pem"), subject("new/ca.pem"));
    desk.sh("cat ca.pem new/ca.pem >both; cp both new/ca.pem");
    desk.sh("rds-ctl certs host ::1 --name new --dir new");
    desk.accepts("-CAfile both old.pem new/new.pem");
    desk.rejects("-CAfile ca.pem new/new.pem", "unable to get local issuer");
}

#[test]
fn nothing_outlasts_its_ca() {
    let desk = Desk::new();
    desk.sh("rds-ctl certs ca --days 10 --name 'Our CA'; rds-ctl certs host ::1 --days 3");
    desk.assert_days("::1.pem", 3);
    let note = desk.sh("rds-ctl certs host ::2 2>&1 >/dev/null; rds-ctl certs revoke --renew >&2");
    assert!(note.contains("when the CA expires"), "{note}");
    let ends = desk.sh("{ openssl x509 -in ca.pem -noout -enddate
        openssl x509 -in ::2.pem -noout -enddate
        openssl crl -in crl-1.pem -noout -nextupdate; } | cut -d= -f2");
    assert_eq!(ends.lines().collect::<Vec<_>>(), [ends.lines().next().unwrap(); 3]);
    desk.sh("rds-ctl certs revoke --renew --days 1");
    let later = format!("-attime $(($(date +%s) + 2 * {DAY}))");
    desk.rejects(&format!("{later} {}", against("crl-2.pem", "::2.pem")), "CRL has expired");
    desk.refuses("host ::3 --name 'Our CA'", 1, "the CA itself is called CN=Our CA");
}

#[test]
fn nothing_is_overwritten_and_no_half_of_a_pair_is_left() {
    let desk = Desk::with_ca();
    desk.refuses("ca", 1, "ca.pem exists");
    for taken in ["a.pem", "a.key"] {
        let (path, complaint) = (desk.path().join(taken), format!("{taken} exists"));
        fs::write(&path, "mine").unwrap();
        desk.refuses("host ::1 --name a", 1, &complaint);
        fs::remove_file(&path).unwrap();
        symlink("elsewhere", &path).unwrap();
        desk.refuses("host ::1 --name a", 1, &complaint);
        fs::remove_file(&path).unwrap();
    }
    desk.sh("rm ca.pem");
    desk.refuses("ca", 1, "ca.key exists");
}

#[test]
fn bad_arguments_are_refused_with_the_cause() {
    let desk = Desk::with_ca();
    for (arguments, complaint) in [
        ("host", "<ADDRESS>"),
        ("host localhost", "never a host name"),
        ("host 10.0.0.0/24", "no port, prefix or zone"),
        ("host ::1 0.0.0.0", "wildcard"),
        ("host ::", "wildcard"),
        ("host ::ffff:0.0.0.0", "wildcard"),
        ("host 224.0.0.1", "multicast"),
        ("host ::1 --name a/b", "slash"),
        ("host ::1 --name ''", "1 to 64 characters"),
        ("ca --name $(printf %065d 0)", "1 to 64 characters"),
        ("host ::1 --name $'a\\nb'", "does not print"),
        ("host ::1 --name ca", "the CA's own files"),
        ("host ::1 --name crl-7", "the CA's own files"),
        ("host ::1 --days 0", "from 1 to 36500"),
        ("ca --days 36501", "from 1 to 36500"),
        ("revoke --renew --days=-1", "from 1 to 36500"),
        ("revoke", "<CERT>"),
    ] {
        desk.refuses(arguments, 2, complaint);
    }
    desk.refuses("ca --dir $'a\\nb'", 1, "not printable UTF-8");
    desk.refuses("ca --dir ca.pem", 1, "cannot make the folder");
}

#[test]
fn a_ca_that_cannot_sign_is_refused_with_the_cause() {
    Desk::new().refuses("host ::1", 1, "make a CA with `rds-ctl certs ca`");
    let encrypt = "openssl pkey -in ca.key -aes128 -passout pass:word -out new";
    for (damage, complaint) in [
        ("rm ca.key", "ca.key: No such file"),
        ("rm ca.key; mkfifo ca.key", "ca.key: it is not a regular file"),
        ("truncate -s 17M ca.key", "ca.key: it is larger than 16 MiB"),
        ("cp ca.pem ca.key", "ca.key is not PEM with a BEGIN PRIVATE KEY line"),
        ("truncate -s 200 ca.pem", "ca.pem is cut short"),
        ("sed -i 3d ca.pem", "ca.pem has a damaged certificate"),
        ("openssl x509 -in ca.pem -outform der -out new; mv new ca.pem", "ca.pem is not PEM"),
        (&format!("openssl {P256} >ca.key"), "ca.key is not the key of"),
        ("openssl ecparam -name secp256k1 -genkey >ca.key", "is none of these"),
        (&format!("{encrypt}; mv new ca.key"), "has a passphrase"),
        (&format!("{encrypt} -traditional; mv new ca.key"), "has a passphrase"),
        ("rds-ctl certs host ::2; mv ::2.pem ca.pem; mv ::2.key ca.key", "CN=::2 is not a CA"),
    ] {
        let desk = Desk::with_ca();
        desk.sh(damage);
        desk.refuses("host ::1", 1, complaint);
    }
    let fenced = "-subj /CN=a -addext nameConstraints=permitted\\;IP:10.0.0.0/255.0.0.0";
    for (options, arguments, complaint) in [
        ("-subj /DC=com/DC=example/CN=a", "host ::1", "repeats an attribute"),
        ("-subj /CN=a -addext keyUsage=cRLSign", "host ::1", "lacks keyCertSign"),
        ("-subj /CN=a -addext keyUsage=keyCertSign", "revoke --renew", "lacks cRLSign"),
        ("-subj /CN=a -addext extendedKeyUsage=serverAuth", "host ::1", "or clientAuth"),
        (fenced, "host 10.0.0.1 192.0.2.1", "name constraints"),
    ] {
        Desk::with_openssl_ca(P256, options).refuses(arguments, 1, complaint);
    }
    for (year, complaint) in [(1960, "expired at 1961-01-01T00:00:00Z"), (2200, "before 2200-")] {
        let (desk, key) = (Desk::new(), KeyPair::generate().unwrap());
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_before = date_time_ymd(year, 1, 1);
        params.not_after = date_time_ymd(year + 1, 1, 1);
        fs::write(desk.path().join("ca.pem"), params.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(desk.path().join("ca.key"), key.serialize_pem()).unwrap();
        desk.refuses("host ::1", 1, complaint);
    }
}

#[test]
fn openssls_cas_sign_and_revoke() {
    let options = format!("-utf8 -subj '/C=FR/O=Société/CN=CA/emailAddress=a@b.example' {USAGE}");
    for (key, label) in [
        ("genrsa 2048", "PRIVATE KEY"),
        ("genrsa -traditional 2048", "RSA PRIVATE KEY"),
        (P256, "EC PARAMETERS"),
        ("ecparam -name secp521r1 -genkey -noout", "EC PRIVATE KEY"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384", "PRIVATE KEY"),
        ("genpkey -algorithm ed25519", "PRIVATE KEY"),
    ] {
        let desk = Desk::with_openssl_ca(key, &options);
        assert_eq!(desk.sh("head -1 ca.key"), format!("-----BEGIN {label}-----\n"));
        desk.sh("for n in 1 2; do rds-ctl certs host ::$n; done
            rds-ctl certs revoke ::2.pem; rds-ctl certs revoke --renew");
        desk.accepts(&against("crl-2.pem", "::1.pem"));
        desk.rejects(&against("crl-2.pem", "::2.pem"), "certificate revoked");
    }
}

#[test]
fn files_may_have_text_a_byte_order_mark_and_dos_line_ends() {
    let desk = Desk::with_ca();
    desk.sh(r"cp ca.pem clean; openssl x509 -in clean -text >ca.pem
        sed -i '1s/^/\xef\xbb\xbf/; s/$/ \r/' ca.pem ca.key; truncate -s -3 ca.key
        rds-ctl certs host ::1");
    desk.accepts("-CAfile clean ::1.pem");
}

#[test]
fn an_intermediate_ca_goes_with_the_hosts_certificate() {
    let desk = Desk::with_openssl_ca(P256, &format!("-subj /CN=root {USAGE}"));
    desk.sh(&format!(
        "mv ca.pem root.pem; mv ca.key root.key; openssl {P256} >ca.key
        openssl req -x509 -key ca.key -subj /CN=middle {USAGE} -CA root.pem -CAkey root.key >ca.pem
        rds-ctl certs host ::1; cat root.pem >>ca.pem; rds-ctl certs host ::2"
    ));
    for host in ["::1.pem", "::2.pem"] {
        assert_eq!(desk.sh(&format!("grep -c BEGIN {host}")), "2\n");
        desk.accepts(&format!("-CAfile root.pem -untrusted {host} {host}"));
    }
    assert!(desk.sh("rds-ctl certs revoke ::1.pem").contains("# Lists 1 certificate,"));
    desk.rejects(&against("crl-1.pem", "::1.pem"), "certificate revoked");
}

#[test]
fn each_list_keeps_what_the_last_one_had() {
    let desk = Desk::with_ca();
    desk.sh("for n in 1 2 3 4 5; do rds-ctl certs host ::$n; done; rds-ctl certs revoke --renew");
    desk.accepts(&against("crl-1.pem", "::1.pem"));
    desk.sh("rds-ctl certs revoke ::1.pem; mv crl-2.pem crl-9.pem; cat ::2.pem ::3.pem >two");
    desk.sh("touch index; echo 20 >number
        printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index\ncrlnumber=number\n' >cnf
        ca='openssl ca -config cnf -cert ca.pem -keyfile ca.key -md sha256'
        $ca -revoke ::4.pem -crl_reason keyCompromise
        $ca -revoke ::5.pem -crl_reason removeFromCRL; $ca -gencrl -crldays 1 >theirs");
    desk.sh("rds-ctl certs revoke two --previous theirs");
    let said = desk.sh("rds-ctl certs revoke ::1.pem");
    let serial = desk.sh("openssl x509 -in ::1.pem -noout -serial | sed 's/serial=0*//'");
    let start = format!("# Already revoked: CN=::1, serial {serial}# Lists 4 certificates, ");
    let end = format!("\ncrl = \"{}/crl-11.pem\"\n", desk.path().display());
    assert!(said.starts_with(&start) && said.ends_with(&end), "{said}");
    for n in 1..=4 {
        desk.rejects(&against("crl-11.pem", &format!("::{n}.pem")), "certificate revoked");
    }
    desk.accepts(&against("crl-11.pem", "::5.pem"));
    let list = desk.sh("openssl crl -in crl-11.pem -noout -crlnumber -text");
    assert!(list.contains("crlNumber=0x22\n") && list.contains("Key Compromise"), "{list}");
}

#[test]
fn only_what_this_ca_signed_is_revoked_or_taken_in() {
    let desk = Desk::new();
    desk.sh("for dir in . twin; do
            rds-ctl certs ca --dir $dir --name same; rds-ctl certs host ::1 --dir $dir
        done
        rds-ctl certs revoke --renew --dir twin");
    desk.refuses("revoke ::1.pem twin/::1.pem", 1, "this CA did not sign it");
    desk.refuses("revoke ca.pem", 1, "it is the CA");
    desk.refuses("revoke ::1.key", 1, "::1.key is not PEM with a BEGIN CERTIFICATE line");
    desk.refuses("revoke ::1.pem --previous twin/crl-1.pem", 1, "no list that this CA signed");
    desk.sh(
        "openssl req -x509 -key ::1.key -subj /CN=a -CA ca.pem -CAkey ca.key -set_serial -5 >a",
    );
    desk.refuses("revoke a", 1, "a serial number is negative");
    desk.sh("touch crl-1.pem");
    desk.refuses("revoke ::1.pem", 1, "crl-1.pem is not PEM with a BEGIN X509 CRL line");
}
