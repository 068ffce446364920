//! The RDS daemon.

#[allow(unsafe_code)]
fn main() -> std::process::ExitCode {
    // SAFETY: no thread has been started yet.
    unsafe { rds_transport_ib::allow_release_after_removal() };
    rdsd::main()
}
