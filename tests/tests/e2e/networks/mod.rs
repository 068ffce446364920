//! Networks other than fixed addresses that all reach each other.

mod addresses;
mod failures;
mod nat;
mod support;
