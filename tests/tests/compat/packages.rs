//! Upgrades from the release's deb and `make install`, which owned `rds-info` and `rds-ping`.

use rds_tests::Build::{Current, Released};
use rds_tests::packages::{Format, Owner, Root};

#[test]
fn an_upgraded_deb_keeps_the_short_names_until_rds_tools_comes() {
    let Some(root) = Root::new(Format::Deb) else { return };
    let folder = root.path().join("tmp");
    root.install(&Format::Deb.build(Released, &folder.join("old"), &[]));
    root.assert_short_names(Owner::Rdsd);

    root.install(&Format::Deb.build(Current, &folder.join("new"), &[]));
    root.assert_both_names(Owner::Rdsd);
    root.assert_man_pages(Owner::Rdsd);

    root.install(&Format::Deb.stand_in(&folder));
    root.assert_both_names(Owner::RdsTools);
    root.assert_man_pages(Owner::RdsTools);
}

#[test]
fn make_install_replaces_what_the_release_shadowed_rds_tools_with() {
    let Some(root) = Root::new(Format::Deb) else { return };
    root.make(Released, "install", "/usr/local");
    root.install(&Format::Deb.stand_in(&root.path().join("tmp")));

    root.make(Current, "install", "/usr/local");
    root.assert_both_names(Owner::RdsTools);
    root.assert_man_pages(Owner::RdsTools);

    root.remove("rds-tools");
    root.assert_both_names(Owner::Rdsd);
    root.make(Current, "uninstall", "/usr/local");
    assert_eq!(root.rds_files(), "");
}
