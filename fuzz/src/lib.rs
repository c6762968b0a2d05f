//! What the fuzz targets and the seeded mutation tests share.

pub mod mutate;
pub mod read;
