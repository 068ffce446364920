//! Tests in guests: one program, a module for each topic. Boots are slow, so a test has many cases.

mod bonding;
mod kernel_tcp;
mod package;
mod rdma;
mod reference;
