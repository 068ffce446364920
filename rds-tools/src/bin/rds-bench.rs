//! The `rds-bench` command.

fn main() -> std::process::ExitCode {
    rds_tools::main(rds_tools::bench::run)
}
