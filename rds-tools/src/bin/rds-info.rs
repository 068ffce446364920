//! The `rds-info` command.

fn main() -> std::process::ExitCode {
    rds_tools::main(rds_tools::info::run)
}
