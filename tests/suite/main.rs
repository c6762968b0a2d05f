//! One binary, so that wgpu is linked once and the tests share a device.

mod checker;
mod cli;
mod common;
mod executor;
mod generator;
mod hub;
mod kernels;
mod memory;
mod random_graphs;
mod regions;
mod snapshots;
mod weights;
