//! Prints each drop as it happens, with what to check.

use rds_client::control::EventKind;
use rds_client::{ControlError, Daemon, Reason};

fn main() -> Result<(), ControlError> {
    let mut events = Daemon::find()?.subscribe()?;
    println!("waiting for drops");
    while let Some(event) = events.recv(None)? {
        if let EventKind::Drop { remote, reason, .. } = event.kind {
            println!("{remote}: {reason}. {}", reason.parse().map_or("", Reason::advice));
        }
    }
    Ok(())
}
