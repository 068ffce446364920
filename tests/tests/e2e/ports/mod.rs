//! What `docs/ports.md` says: reserved ports and the audit log, with clients of several users.

mod audit;
mod rules;
mod support;
