//! Tests with real processes and sockets, one module per topic. They share one binary because linking is slow.
//!
//! Run one topic with `cargo test --test suite TOPIC`. `harness` explains how to write a test.

mod harness;

mod bench;
mod collectives;
mod doctor;
mod examples;
mod harness_checks;
mod placement;
mod run;
mod startup;
mod tcp_settings;
