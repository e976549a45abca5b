//! Tagged messages that move while the application computes.
