//! The deb, the RPM and `make install` beside Oracle's rds-tools, each in a private root.

use std::path::Path;

use rds_tests::Build::Current;
use rds_tests::c_library::Installed;
use rds_tests::packages::{Format, Owner, Root};
use rds_tests::{sh, source};

#[test]
fn the_deb_installs_beside_rds_tools_and_runs_the_demo_and_the_c_example() {
    let Some(root) = Root::new(Format::Deb) else { return };
    let package = Format::Deb.build(Current, &root.path().join("tmp/rdsd"), &[]);
    comes_and_goes_beside_rds_tools(&root, Format::Deb, &package, &package);
    let files = root.sh(&format!("dpkg-deb --contents {}", package.display()));
    let multiarch = root.sh("dpkg-architecture -qDEB_HOST_MULTIARCH");
    let dissector = format!("./usr/lib/{}/wireshark/plugins/rdsd.lua\n", multiarch.trim());
    assert!(files.contains(&dissector), "{files}");
}

#[test]
fn the_rpm_installs_beside_rds_tools_and_runs_the_demo_and_the_c_example() {
    let Some(root) = Root::new(Format::Rpm) else { return };
    let [package, upgrade] = ["RPM_RELEASE=1", "RPM_RELEASE=2"].map(|release| {
        Format::Rpm.build(Current, &root.path().join("tmp").join(release), &[release])
    });

    let query =
        |what: &str| root.sh(&format!("rpm --dbpath $PWD/tmp/db -qp {what} {}", package.display()));
    assert_eq!(query("--conflicts"), "");
    let requires = query("--requires");
    assert!(requires.contains("libc.so.6") && requires.contains("\nsystemd\n"), "{requires}");
    let files = query("--qf '[%{FILENAMES} %{FILEFLAGS:fflags}\\n]'");
    for line in [
        "/etc/rdsd/rdsd.toml cn",
        "/usr/lib64/librds_preload.so ",
        "/usr/lib64/wireshark/plugins/rdsd.lua ",
        "/usr/lib/systemd/system/rdsd.service ",
        "/usr/share/licenses/rdsd/LICENSE l",
    ] {
        assert!(files.lines().any(|found| found == line), "no {line:?} in {files}");
    }

    comes_and_goes_beside_rds_tools(&root, Format::Rpm, &package, &upgrade);
}

fn comes_and_goes_beside_rds_tools(root: &Root, format: Format, package: &Path, upgrade: &Path) {
    let stand_in = format.stand_in(&root.path().join("tmp"));
    let names_belong_to = |owner| {
        root.assert_both_names(owner);
        root.assert_man_pages(owner);
    };

    // rds-tools comes first, and goes first.
    root.install(&stand_in);
    let rds_tools_alone = root.rds_files();
    root.install(package);
    names_belong_to(Owner::RdsTools);
    root.sh("grep ^rdsd: etc/passwd; test -L etc/systemd/system/sockets.target.wants/rdsd.socket");
    let shown = root.sh("usr/share/doc/rdsd/examples/demo");
    assert!(shown.contains("0 lost, 0 duplicated, 0 reordered, 0 corrupt"), "{shown}");
    let libraries = root.path().join(if format == Format::Rpm { "usr/lib64" } else { "usr/lib" });
    Installed { root: root.path().into(), libraries }.run_example(&root.path().join("usr"));
    root.remove("rds-tools");
    names_belong_to(Owner::Rdsd);

    root.sh("echo '# edited' >>etc/rdsd/rdsd.toml");
    root.install(upgrade);
    names_belong_to(Owner::Rdsd);
    root.sh("grep '# edited' etc/rdsd/rdsd.toml");

    // rds-tools comes second, and stays.
    root.install(&stand_in);
    names_belong_to(Owner::RdsTools);
    root.remove("rdsd");
    root.assert_short_names(Owner::RdsTools);
    assert_eq!(root.rds_files(), rds_tools_alone);

    // rdsd alone.
    root.remove("rds-tools");
    root.install(package);
    names_belong_to(Owner::Rdsd);
    root.remove("rdsd");
    assert_eq!(root.rds_files(), "");
    assert_eq!(root.sh("find etc -type l"), "");
}

#[test]
fn make_install_shadows_no_rds_tools_that_comes_before_or_after_it() {
    let Some(root) = Root::new(Format::Deb) else { return };
    let stand_in = Format::Deb.stand_in(&root.path().join("tmp"));
    root.install(&stand_in);
    let rds_tools_alone = root.rds_files();
    root.make(Current, "install", "/usr/local");
    root.assert_both_names(Owner::RdsTools);
    root.assert_man_pages(Owner::RdsTools);
    root.remove("rds-tools");
    root.assert_both_names(Owner::Rdsd);
    root.install(&stand_in);
    root.assert_both_names(Owner::RdsTools);
    root.make(Current, "uninstall", "/usr/local");
    assert_eq!(root.rds_files(), rds_tools_alone);
}

#[test]
fn make_install_and_uninstall_leave_rds_tools_in_the_same_prefix_alone() {
    let Some(root) = Root::new(Format::Deb) else { return };
    root.sh(&format!("{} usr/local", source("tests/stand-in/files").display()));
    let rds_tools_alone = root.rds_files();
    root.make(Current, "install", "/usr/local");
    root.assert_both_names(Owner::RdsTools);
    root.assert_man_pages(Owner::RdsTools);
    root.make(Current, "uninstall", "/usr/local");
    assert_eq!(root.rds_files(), rds_tools_alone);
}

#[test]
fn a_short_name_hands_over_to_no_wrapper_second_installation_or_relative_folder() {
    let folder = tempfile::tempdir().unwrap();
    let output = sh(&format!(
        r#"cd {}; mkdir own copy package wrapper
        install {script} own/rds-info; install {script} copy/rds-info
        printf '#!/bin/sh\necho own "$@"\n' >own/rdsd-info
        printf '#!/bin/sh\n[ $# = 0 ] && exec %s/own/rds-info wrapped\n' "$PWD" >wrapper/rds-info
        chmod +x own/* wrapper/*; ln -s {program} package/rds-info; {stand_in} relative
        PATH=$PWD/wrapper:$PWD/own:$PWD/copy:$PWD/package:relative/bin:$PWD/own rds-info"#,
        folder.path().display(),
        script = source("packaging/short-name").display(),
        program = Current.binary("rdsd-info").display(),
        stand_in = source("tests/stand-in/files").display(),
    ));
    assert_eq!(output, "own wrapped\n");
}
