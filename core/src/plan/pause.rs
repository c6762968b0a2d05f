//! A plan that runs in two halves, so that its caller can compute a loss between the forward and the backward pass.

use std::collections::HashSet;

use super::{GRADIENT_PREFIX, Plan, Port, Step, TensorId};

impl Port {
    /// Whether it belongs to the second half of a plan that [pauses](Plan::pause).
    pub fn is_gradient(&self) -> bool {
        self.name.starts_with(GRADIENT_PREFIX)
    }
}

impl Plan {
    /// How many of its steps give all requirements and all outputs but gradients, if they need no input that is a
    /// gradient. An output keeps its bytes to the end of a run and an input has its bytes from the start, so the ones
    /// can be read and the others written there.
    pub fn pause(&self) -> Option<usize> {
        let early = self.outputs.iter().filter(|port| !port.is_gradient()).chain(&self.requirements);
        let early = HashSet::<_>::from_iter(early.map(|port| port.tensor));
        let late =
            HashSet::<_>::from_iter(self.inputs.iter().filter(|port| port.is_gradient()).map(|port| port.tensor));
        let writes_early = |step: &Step| touched(step).iter().any(|(id, is_written)| *is_written && early.contains(id));
        let count = self.steps.iter().rposition(writes_early).map_or(0, |last| last + 1);
        let is_early = |step: &Step| touched(step).iter().all(|(id, _)| !late.contains(id));
        (!late.is_empty() && self.steps[..count].iter().all(is_early)).then_some(count)
    }
}

/// Each with whether the step writes it. A repeat writes the carry that it hands over to.
fn touched(step: &Step) -> Vec<(TensorId, bool)> {
    match step {
        Step::Dispatch(it) => {
            it.operands().map(|id| (id, false)).chain(it.writes().map(|written| (written.tensor, true))).collect()
        }
        Step::Transfer(it) => vec![(it.from, false), (it.to, true)],
        Step::Repeat { body, handovers, .. } => {
            body.iter().flat_map(touched).chain(handovers.iter().map(|it| (it.present, true))).collect()
        }
    }
}
