//! A plan for people and for scripts: as text, as a page, and as JSON.

pub mod json;
pub mod page;
mod table;
pub mod text;

pub use table::table;
