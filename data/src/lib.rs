//! Tensor files, images, data sets and downloads.

#[cfg(feature = "datasets")]
pub mod dataset;
mod file;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "images")]
pub mod image;
pub mod npy;
#[cfg(feature = "images")]
mod preprocess;

pub use file::{FileError, prepare_folder, write_atomically};
#[cfg(feature = "images")]
pub use preprocess::{Interpolation, Preprocess, Resize};
