//! Sharing the engine between the tasks of one thread.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use tokio::sync::Notify;

use super::Engine;

/// The engine, shared by the tasks of one thread.
#[derive(Clone)]
pub struct Handle(Rc<(RefCell<Engine>, Notify)>);

impl Handle {
    /// Wraps an engine. Nothing moves until [`Handle::drive`] is polled.
    pub fn new(engine: Engine) -> Self {
        Self(Rc::new((RefCell::new(engine), Notify::new())))
    }

    /// Calls the engine, and has it follow up on whatever that started.
    pub fn with<R>(&self, call: impl FnOnce(&mut Engine) -> R) -> R {
        let result = self.engine().call(call);
        self.0.1.notify_one();
        result
    }

    /// For the task that turns the engine.
    pub(crate) fn engine(&self) -> RefMut<'_, Engine> {
        self.0.0.borrow_mut()
    }

    /// Ends once [`Handle::with`] has been called.
    pub(crate) async fn called(&self) {
        self.0.1.notified().await;
    }
}
