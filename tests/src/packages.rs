//! Builds the deb and the RPM, and installs them and a stand-in for Oracle's rds-tools into a
//! private root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Build, Process, run, shell, skip, source};

/// A kind of package.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// For dpkg.
    Deb,
    /// For rpm.
    Rpm,
}

impl Format {
    /// Also the name of its `make` target.
    fn extension(self) -> &'static str {
        match self {
            Self::Deb => "deb",
            Self::Rpm => "rpm",
        }
    }

    /// Whether this machine can build such a package. If not, the test is skipped.
    pub fn can_build(self) -> bool {
        let (program, package) = match self {
            Self::Deb => ("dpkg-shlibdeps", "dpkg-dev"),
            Self::Rpm => ("rpmbuild", "rpm"),
        };
        let found = Command::new(program).arg("--version").output().is_ok();
        if !found {
            skip(format_args!("needs {program}, from the package {package}"));
        }
        found
    }

    /// Packs a build's programs, uncompressed, in place of whatever `folder` held.
    #[track_caller]
    pub fn build(self, build: Build, folder: &Path, variables: &[&str]) -> PathBuf {
        let _ = fs::remove_dir_all(folder);
        let mut command = make(build, self.extension());
        command.args(["DEB_COMPRESSION=none", "RPM_PAYLOAD=w.ufdio"]).args(variables);
        run(command.args(["DEB", "RPM"].map(|kind| format!("{kind}_DIR={}", folder.display()))));
        package_in(folder)
    }

    /// Packs the stand-in for rds-tools, in `folder`.
    #[track_caller]
    pub fn stand_in(self, folder: &Path) -> PathBuf {
        let package = folder.join("rds-tools").with_extension(self.extension());
        run(Command::new(source("tests/stand-in/pack")).arg(self.extension()).arg(&package));
        package
    }
}

/// The package that [`Format::build`] left in `folder`.
pub fn package_in(folder: &Path) -> PathBuf {
    fs::read_dir(folder).unwrap().next().expect("no package was built").unwrap().path()
}

/// `make TARGET` in a build's source, with the programs that it has already compiled.
pub fn make(build: Build, target: &str) -> Command {
    let mut command = Command::new("make");
    command.arg("-C").arg(build.source("")).arg(target);
    command.arg(format!("BINARIES={}", build.binary("rdsd").parent().unwrap().display()));
    command
}

/// Whose programs answer to `rds-info` and `rds-ping`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// This project's.
    Rdsd,
    /// The stand-in's.
    RdsTools,
}

/// dpkg runs no trigger of a package whose dependencies are missing, so a package provides them.
/// It owns a file, or dpkg would forget it.
const DPKG_HOST: &str = "mkdir -p var/lib/dpkg/info; touch usr/base
    printf '%s\n' /usr /usr/base >var/lib/dpkg/info/base.list
    printf '%s\n' 'Package: base' 'Status: install ok installed' 'Version: 1' \
        'Architecture: all' 'Maintainer: -' 'Description: -' \
        'Provides: libc6 (= 99), libgcc-s1 (= 99), systemd' >var/lib/dpkg/status";

/// rpm runs scriptlets in a chroot, which needs the programs that they call.
const RPM_HOST: &str = r#"programs=(/bin/{sh,systemctl,systemd-sysusers} /usr/bin/{ln,readlink,rm})
    libraries=$(ldd "${programs[@]}" | grep -oP '/\S+(?= \(0x)' | sort -u)
    cp --parents -L "${programs[@]}" $libraries .
    echo root:x:0:0::/:/bin/sh >etc/passwd; echo root:x:0: >etc/group"#;

/// A temporary folder that stands for a host's `/`.
pub struct Root {
    folder: TempDir,
    format: Format,
}

impl Root {
    /// An empty host. Gives `None` after a [`skip`].
    pub fn new(format: Format) -> Option<Self> {
        if !format.can_build() {
            return None;
        }
        if format == Format::Rpm && !nix::unistd::geteuid().is_root() {
            skip("needs root, because rpm runs scriptlets in a chroot");
            return None;
        }
        let root = Self { folder: tempfile::tempdir().unwrap(), format };
        root.sh("mkdir -p etc tmp usr/bin");
        root.sh(match format {
            Format::Deb => DPKG_HOST,
            Format::Rpm => RPM_HOST,
        });
        Some(root)
    }

    /// Where the host's `/` is.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// A script that runs in this folder, and finds this host's programs first.
    pub fn shell(&self, script: &str) -> Command {
        let root = self.path().display();
        let path = format!("{root}/usr/local/bin:{root}/usr/bin:/usr/bin:/usr/sbin:/bin:/sbin");
        let mut command = shell(script);
        command.current_dir(self.path()).env("PATH", path);
        command
    }

    /// Runs a [`Root::shell`] script, which must succeed, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(&mut self.shell(script))
    }

    /// Runs dpkg or rpm on this host.
    #[track_caller]
    fn manage(&self, arguments: &str) {
        let manager = match self.format {
            Format::Deb => {
                "dpkg --root=$PWD --log=tmp/dpkg.log --path-include='*' \
                 --force-script-chrootless,not-root"
            }
            Format::Rpm => "rpm --root $PWD --dbpath /var/lib/rpm --nodeps",
        };
        let output = self.sh(&format!("{manager} {arguments} 2>&1"));
        // rpm succeeds after most scriptlets that fail.
        assert!(!output.contains("scriptlet failed") && !output.contains("not found"), "{output}");
    }

    /// Installs a package, or upgrades to it.
    #[track_caller]
    pub fn install(&self, package: &Path) {
        let action = match self.format {
            Format::Deb => "--install",
            Format::Rpm => "--upgrade",
        };
        self.manage(&format!("{action} {}", package.display()));
    }

    /// Removes a package, and with dpkg its configuration.
    #[track_caller]
    pub fn remove(&self, name: &str) {
        let action = match self.format {
            Format::Deb => "--purge",
            Format::Rpm => "--erase",
        };
        self.manage(&format!("{action} {name}"));
    }

    /// Runs `make install` or `make uninstall` for this host.
    #[track_caller]
    pub fn make(&self, build: Build, target: &str, prefix: &str) {
        let variables = [format!("DESTDIR={}", self.path().display()), format!("PREFIX={prefix}")];
        run(make(build, target).args(variables));
    }

    /// Checks that `rdsd-info` and `rdsd-ping` run, and that `owner` has the short names.
    #[track_caller]
    pub fn assert_both_names(&self, owner: Owner) {
        for tool in ["info", "ping"] {
            assert!(self.sh(&format!("rdsd-{tool} --help")).contains("--socket"));
        }
        self.assert_short_names(owner);
    }

    /// Checks whose `rds-info` and `rds-ping` a script gets, and that it gets their exit status.
    #[track_caller]
    pub fn assert_short_names(&self, owner: Owner) {
        for name in ["rds-info", "rds-ping"] {
            let ran = Process::spawn(&mut self.shell(&format!("{name} '--no  such'"))).wait();
            let (status, text) = match owner {
                Owner::Rdsd => (2, "unexpected argument '--no  such'".to_owned()),
                Owner::RdsTools => (42, format!("stand-in {name} --no  such")),
            };
            let output = ran.stdout + &ran.stderr;
            assert!(output.contains(&text), "{name} is not that of {owner:?}: {output}");
            assert_eq!(ran.status.code(), Some(status));
        }
    }

    /// Checks that each short name has one man page on this host, and that it is `owner`'s.
    #[track_caller]
    pub fn assert_man_pages(&self, owner: Owner) {
        for name in ["rds-info", "rds-ping"] {
            let pages = self.sh(&format!("find usr -name '{name}.1*'"));
            assert_eq!(pages.lines().count(), 1, "{pages}");
            let text = self.sh(&format!("zcat -f {pages}"));
            match owner {
                Owner::Rdsd => assert!(text.contains("rdsd.toml(5)"), "{text}"),
                Owner::RdsTools => assert_eq!(text, format!("stand-in {name}.1\n")),
            }
        }
    }

    /// The files and links under `/usr` that have "rds" in their path.
    pub fn rds_files(&self) -> String {
        self.sh("find usr -path '*rds*' ! -type d -printf '%y %s %p\\n' | sort")
    }
}
