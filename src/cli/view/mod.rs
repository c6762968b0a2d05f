//! A plan for people: in the terminal, and as a page.

pub mod page;
pub mod text;
