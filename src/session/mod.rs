//! From what a user chooses to an open device and compiled programs.

mod choices;
mod plan_cache;
mod planner;
mod runner;
mod speed;
mod tuning;
mod values;

pub use choices::{Choices, Session, TargetChoice};
pub use plan_cache::PlanCache;
pub use planner::{Batch, Planner};
pub use runner::Runner;
pub use speed::measure_speed;
#[cfg(feature = "jobs")]
pub(crate) use tuning::filler;
pub use tuning::{TuneError, tune};
pub use values::{Loan, Value};
