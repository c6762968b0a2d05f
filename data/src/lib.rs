//! Tensor files, images, data sets, downloads and the feature store.

#[cfg(feature = "datasets")]
pub mod dataset;
mod file;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "images")]
pub mod image;
pub mod npy;
#[cfg(feature = "images")]
pub mod photos;
#[cfg(feature = "images")]
mod preprocess;
#[cfg(feature = "store")]
pub mod store;
#[cfg(feature = "text")]
pub mod text;

pub use file::{FileError, prepare_folder, read_text, write_atomically};
#[cfg(feature = "images")]
pub use preprocess::{Interpolation, Preprocess, Resize};
