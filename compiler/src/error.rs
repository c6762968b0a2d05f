use crate::ir::InvalidGraph;
use crate::plan::InvalidPlan;
use crate::{Bytes, OverBudget, TraceError, Type};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CompileError {
    #[error(transparent)]
    Graph(#[from] InvalidGraph),
    #[error(transparent)]
    Rewrite(#[from] TraceError),
    #[error(
        "`{name}` is {ty} and takes {bytes}, but the target binds at most {limit} at once, and it cannot be cut \
         into few enough pieces\n  try --budget, a smaller batch or input, or a device with larger bindings"
    )]
    TooLarge { name: String, ty: Type, bytes: Bytes, limit: Bytes },
    #[error(transparent)]
    OverBudget(Box<OverBudget>),
    #[error("these shapes need an arena of {needed}, and the program's has {arena}; compile it for the largest shapes")]
    NoRoom { arena: Bytes, needed: Bytes },
    #[error("{layer}: {cause}")]
    Unsupported { layer: String, cause: String },
    #[error("a fault in Tenure, please report it: {0}")]
    Plan(#[from] InvalidPlan),
    #[error("a fault in Tenure, please report it: {0}")]
    Internal(String),
}
