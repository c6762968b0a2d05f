//! A plan for people and for scripts: as text, as a page, and as JSON.

mod answer;
pub mod json;
mod layers;
pub mod page;
mod table;
pub mod text;

pub use answer::Answer;
pub use table::table;
