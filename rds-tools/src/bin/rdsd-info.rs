//! `rds-info` under a name that Oracle's rds-tools does not have.

fn main() -> std::process::ExitCode {
    rds_tools::main(rds_tools::info::run)
}
