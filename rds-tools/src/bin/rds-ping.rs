//! The `rds-ping` command.

fn main() -> std::process::ExitCode {
    rds_tools::main(rds_tools::ping::run)
}
