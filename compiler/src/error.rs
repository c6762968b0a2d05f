use tenure_core::plan::{InvalidPlan, Role, Space};
use tenure_core::{Bytes, Diagnosis, Explain, Plan, Remedy, Setting, Type};
use tenure_graph::TraceError;
use tenure_graph::ir::InvalidGraph;

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
#[non_exhaustive]
pub enum CompileError {
    #[error(transparent)]
    Graph(#[from] InvalidGraph),
    #[error(transparent)]
    Rewrite(#[from] TraceError),
    /// A tensor is above the target's limit for one binding.
    TooLarge {
        name: String,
        ty: Type,
        bytes: Bytes,
        limit: Bytes,
    },
    #[error(transparent)]
    OverBudget(Box<OverBudget>),
    /// A later plan does not fit the arena that the program has.
    NoRoom {
        arena: Bytes,
        needed: Bytes,
    },
    /// A later plan needs state that the program has no place for, or a parameter of another type.
    NotShared(String),
    Unsupported {
        layer: String,
        cause: String,
    },
    Plan(#[from] InvalidPlan),
    Internal(String),
}

impl Explain for CompileError {
    fn diagnosis(&self) -> Diagnosis {
        match self {
            Self::Graph(error) => Diagnosis::new(error),
            Self::Rewrite(error) => error.diagnosis(),
            Self::TooLarge { name, ty, bytes, limit } => Diagnosis::new(format!(
                "`{name}` is {ty} and takes {bytes}, but the target binds at most {limit} at once, and it cannot be cut \
                 into few enough pieces"
            ))
            .trying([
                Remedy::Give(Setting::Budget),
                Remedy::other("a smaller batch or input"),
                Remedy::other("a device with larger bindings"),
            ]),
            Self::OverBudget(over) => over.diagnosis(),
            Self::NoRoom { arena, needed } => format!(
                "these shapes need an arena of {needed}, and the program's has {arena}; compile it for the largest shapes"
            )
            .into(),
            Self::NotShared(cause) => format!("{cause}; compile for these shapes from the start").into(),
            Self::Unsupported { layer, cause } => Diagnosis::new(cause).within(layer),
            Self::Plan(error) => Diagnosis::new(error).within("a fault in Tenure, please report it"),
            Self::Internal(cause) => Diagnosis::new(cause).within("a fault in Tenure, please report it"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
#[non_exhaustive]
pub struct OverBudget {
    pub budget: Bytes,
    /// The smallest plan that was found. A budget of its total is met.
    pub smallest: Plan,
    pub(crate) coupling: Option<CoupledLayer>,
}

/// A layer that needs all rows of the batch, which therefore cannot run in chunks.
#[derive(Debug)]
pub(crate) struct CoupledLayer {
    pub layer: String,
    pub batch: usize,
    /// Whether it updates running statistics, as a batch norm in training does.
    pub is_batch_norm: bool,
}

impl OverBudget {
    fn trained_bytes(&self) -> Bytes {
        Bytes(self.smallest.bytes_in(Space::State).0.saturating_sub(self.smallest.bytes_of(Role::Cache).0))
    }

    fn problem(&self) -> String {
        let (plan, timeline) = (&self.smallest, self.smallest.timeline());
        let (total, state, cache) = (plan.total_bytes(), self.trained_bytes(), plan.bytes_of(Role::Cache));
        let mut lines = vec![format!("cannot fit in {}; the smallest plan found needs {total}", self.budget)];
        if let Some(peak) = timeline.events.get(timeline.peak()) {
            lines.push(format!("its arena is fullest at `{}`, with {}", peak.name, peak.live_bytes));
        }
        if 4 * state.0 > total.0 {
            lines.push(format!("the trained weights and the optimiser's state take {state} on the device"));
        }
        if 4 * cache.0 > total.0 {
            lines.push(format!("the cache takes {cache}"));
        }
        if let Some(CoupledLayer { layer, batch, is_batch_norm }) = &self.coupling {
            let verb = if *is_batch_norm { "normalises over" } else { "needs" };
            lines.push(format!("`{layer}` {verb} the whole batch of {batch}, so the batch cannot be chunked"));
        }
        lines.join("\n  ")
    }

    fn ways_to_need_less(&self) -> Vec<Remedy> {
        if self.trained_bytes() > self.budget {
            return vec![
                Remedy::other("an optimiser with less state"),
                Remedy::set(Setting::Wrt, "LAYER").to("train fewer weights"),
            ];
        }
        match &self.coupling {
            Some(coupling) if coupling.is_batch_norm => {
                vec![Remedy::Lower(Setting::Batch), Remedy::Give(Setting::FreezeNorm)]
            }
            Some(_) => vec![Remedy::Lower(Setting::Batch)],
            None => vec![Remedy::other("a smaller input")],
        }
    }
}

impl Explain for OverBudget {
    fn diagnosis(&self) -> Diagnosis {
        let enough = Remedy::set(Setting::Budget, rounded_up(self.smallest.total_bytes()));
        Diagnosis::new(self.problem()).trying([enough]).trying(self.ways_to_need_less())
    }
}

/// As a budget is written, and within 1% above.
fn rounded_up(bytes: Bytes) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    let (name, size) = units.into_iter().find(|&(_, size)| bytes.0 >= 100 * size).unwrap_or(("B", 1));
    format!("{}{name}", bytes.0.div_ceil(size))
}
