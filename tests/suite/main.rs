//! One binary, so that wgpu is linked once and the tests share a device.

mod artifacts;
mod budget;
mod budget_random;
mod checker;
mod cli;
mod common;
mod embed;
mod executor;
mod extend;
mod generator;
mod gradients;
mod hub;
mod kernels;
mod memory;
mod mutations;
mod onnx;
mod precision;
mod random_graphs;
mod regions;
mod rows;
mod scalars;
mod snapshots;
mod train_command;
mod training;
mod tuning;
mod weights;
