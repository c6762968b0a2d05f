//! Tensor files, images, data sets, downloads and the feature store.

#[cfg(feature = "datasets")]
#[doc(hidden)]
pub mod dataset;
mod file;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod hub;
#[cfg(feature = "images")]
pub mod image;
pub mod npy;
#[cfg(feature = "images")]
#[doc(hidden)]
pub mod photos;
#[cfg(feature = "images")]
mod preprocess;
#[cfg(feature = "store")]
pub mod store;

pub use file::FileError;
#[doc(hidden)]
pub use file::{prepare_folder, write_atomically};
#[cfg(feature = "images")]
pub use preprocess::{Interpolation, Preprocess, Resize};
