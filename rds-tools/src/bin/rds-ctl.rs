//! The `rds-ctl` command.

fn main() -> std::process::ExitCode {
    rds_tools::main(rds_tools::ctl::run)
}
