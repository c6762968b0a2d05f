//! Runs a plan that [pauses](Plan::pause): its forward pass, and later its backward pass on what that left in the arena.

use std::ops::Range;

use tenure_core::{Array, InputSpec, Plan};

use crate::engine::Paused;
use crate::ports::{download, upload};
use crate::{Engine, Error, Outputs};

impl Engine {
    pub async fn forward(
        &mut self,
        plan: usize,
        inputs: &[(&str, &Array)],
        goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        self.paused = None;
        let found = self.manifest.plans.get(plan).and_then(|own| Some((own, own.pause()?)));
        let (own, steps) = found.ok_or_else(|| Error::Value(format!("plan {plan} cannot pause for gradients")))?;
        let dims = dims_of(own, inputs).ok_or_else(|| Error::Value(format!("the plan holds for {}", own.ranges)))?;
        let paused = Paused { plan, dims, steps };
        let outputs = self.run_half(&paused, 0..steps, false, inputs, goes_on).await?;
        self.paused = Some(paused);
        Ok(outputs)
    }

    pub async fn backward(
        &mut self,
        gradients: &[(&str, &Array)],
        goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        let paused = self.paused.take().ok_or_else(|| Error::Value("no forward pass waits for gradients".into()))?;
        self.run_half(&paused, paused.steps..self.manifest.plans[paused.plan].steps.len(), true, gradients, goes_on)
            .await
    }

    async fn run_half(
        &mut self,
        Paused { plan: position, dims, .. }: &Paused,
        steps: Range<usize>,
        is_backward: bool,
        given: &[(&str, &Array)],
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<Outputs, Error> {
        let (plan, mut arrays) = (&self.manifest.plans[*position], Vec::new());
        for port in plan.inputs.iter().filter(|port| port.is_gradient() == is_backward) {
            let array =
                named(given, &port.name).ok_or_else(|| Error::Value(format!("`{}` was not given", port.name)))?;
            let ty = plan.type_at(port, dims);
            InputSpec::fixed(&port.name, &ty).check(array.ty())?;
            arrays.push((port, array.cast(ty.dtype)));
        }
        let is_wanted = |name: &str| name.starts_with(tenure_core::plan::GRADIENT_PREFIX) == is_backward;
        let run = async {
            upload(&mut self.memory, plan, dims, &arrays).await?;
            self.steps[*position].run(steps, plan, dims, |_| true, &mut self.memory, &mut goes_on).await?;
            download(&mut self.memory, plan, dims, is_wanted).await
        };
        self.device.guarded(plan.total_bytes(), run).await
    }
}

fn dims_of(plan: &Plan, given: &[(&str, &Array)]) -> Option<Vec<usize>> {
    let value = |dim: usize| {
        let (input, axis) = plan.source_of(dim)?;
        named(given, &plan.inputs[input].name)?.shape().get(axis).copied()
    };
    (0..plan.ranges.dims.len()).map(value).collect::<Option<Vec<_>>>().filter(|dims| plan.ranges.contains(dims))
}

fn named<'a>(given: &[(&str, &'a Array)], name: &str) -> Option<&'a Array> {
    given.iter().find(|it| it.0 == name).map(|it| it.1)
}
