//! The RDS daemon.

fn main() -> std::process::ExitCode {
    rdsd::main()
}
