//! Runs the engine as a tokio task, which sleeps whenever there is no work.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tokio::io::Interest;

use super::pace::Pace;
use crate::engine::Handle;

impl Handle {
    /// Moves messages for as long as it is polled.
    pub async fn drive(&self) -> io::Result<Infallible> {
        let descriptor = self.engine().epoll().0.try_clone()?;
        let descriptor = rds_ipc::watch(descriptor, Interest::READABLE)?;
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let (mut pace, mut set_for) = (Pace::default(), None);
        loop {
            let Some(deadline) = pace.work(&mut self.engine()) else {
                tokio::task::yield_now().await;
                continue;
            };
            if set_for.replace(deadline) != Some(deadline) || timer.is_elapsed() {
                let left = deadline - self.engine().tick();
                timer.as_mut().reset(tokio::time::Instant::now() + left);
            }
            tokio::select! {
                biased;
                ready = descriptor.readable() => ready?.clear_ready(),
                () = self.called() => {}
                () = &mut timer => {}
            }
        }
    }
}
