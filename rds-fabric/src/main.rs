//! The `rds-fabric` command.

fn main() -> std::process::ExitCode {
    rds_fabric::main()
}
