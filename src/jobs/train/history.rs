//! What a run has measured so far.

use std::fmt;
use std::io::{self, Write};

pub const COLUMNS: &str = "step,epoch,loss,test_loss,accuracy";

#[derive(Clone, Copy, Debug)]
pub struct Evaluation {
    /// The number of steps before it.
    pub step: usize,
    pub loss: f64,
    pub accuracy: Option<f64>,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    /// One for each step.
    pub losses: Vec<f32>,
    pub evaluations: Vec<Evaluation>,
}

/// The last loss, and the last evaluation.
impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loss {:.4}", self.losses.last().copied().unwrap_or(f32::NAN))?;
        let Some(evaluation) = self.evaluations.last() else { return Ok(()) };
        write!(f, ", test loss {:.4}", evaluation.loss)?;
        evaluation.accuracy.map_or(Ok(()), |share| write!(f, ", accuracy {:.1}%", 100.0 * share))
    }
}

impl History {
    pub(super) fn write_csv(&self, file: &mut dyn Write, steps_per_epoch: usize) -> io::Result<()> {
        writeln!(file, "{COLUMNS}")?;
        let mut evaluations = self.evaluations.iter().peekable();
        for (step, loss) in (1usize..).zip(&self.losses) {
            let evaluation = evaluations.next_if(|evaluation| evaluation.step == step);
            let cell = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
            let (test_loss, accuracy) =
                (cell(evaluation.map(|it| it.loss)), cell(evaluation.and_then(|it| it.accuracy)));
            writeln!(file, "{step},{},{loss},{test_loss},{accuracy}", step.div_ceil(steps_per_epoch))?;
        }
        Ok(())
    }
}
