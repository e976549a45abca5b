//! Tests with real processes and sockets, one module per topic. They share one binary because linking is slow.
//!
//! Run one topic with `cargo test --test suite TOPIC`. `harness` explains how to write a test.

mod harness;

mod bench;
mod budget;
mod callbacks;
mod closing;
mod collectives;
mod connections;
mod doctor;
mod dropped_receives;
mod errors;
mod examples;
mod flow;
mod gaps;
mod guest;
mod harness_checks;
mod kernel_resources;
mod living_peers;
mod lost_packets;
mod lost_peers;
mod matching;
mod memory_safety;
mod null_rank;
mod observe;
mod ownership;
mod placement;
mod polling;
mod raw;
mod requests;
mod run;
mod sending_ways;
mod shared_memory;
mod startup;
mod strangers;
mod tcp_settings;
