//! How a step tells people what it is doing.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use nix::sys::signal::{Signal, raise};
use quanty_api::EventKind;

const INTERVAL: Duration = Duration::from_secs(2);

pub struct Report {
    pub(super) send: Box<dyn Fn(EventKind) + Send>,
    pub(super) notes: RefCell<Vec<String>>,
    last_sent: Cell<Instant>,
}

impl Report {
    pub fn new(send: impl Fn(EventKind) + Send + 'static) -> Self {
        Self { send: Box::new(send), notes: RefCell::default(), last_sent: Instant::now().into() }
    }

    pub fn progress(&self, message: String) {
        self.last_sent.set(Instant::now());
        (self.send)(EventKind::Progress { message });
    }

    /// For loops: says something only if nothing has been said for a while.
    pub fn now_and_then(&self, message: impl FnOnce() -> String) {
        if self.last_sent.get().elapsed() > INTERVAL {
            self.progress(message());
        }
    }

    /// Announces the next part of a long step.
    pub fn stage(&self, name: &str) {
        self.progress(name.into());
        pause_if_asked(name);
    }

    /// Stays in the change's status.
    pub fn note(&self, note: String) {
        self.notes.borrow_mut().push(note);
    }
}

/// Lets the crash tests stop the program that ships at an exact step or stage. Only root can write the file.
pub(super) fn pause_if_asked(at: &str) {
    const REQUEST: &str = "/run/quanty/pause-at";
    if std::fs::read_to_string(REQUEST).is_ok_and(|wanted| wanted.trim() == at) && std::fs::remove_file(REQUEST).is_ok()
    {
        let _ = raise(Signal::SIGSTOP);
    }
}
