//! Networks other than fixed addresses that all reach each other.

mod failures;
mod support;
