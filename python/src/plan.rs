use pyo3::prelude::*;
use tenure::plan::{Role, Space};
use tenure::view::{Answer, json, page, text};
use tenure::{Bytes, Manifest, OwnWeights};

use crate::choices::Choices;
use crate::error::{Arguments, message, raised};
use crate::graph::Graph;

/// All the device memory that a model takes, and what runs in it. It draws itself in a notebook.
#[pyclass(module = "tenure")]
pub struct Plan(Answer);

impl Plan {
    pub fn fitting(manifest: &Manifest, budget: Option<Bytes>) -> Self {
        Self(Answer::fitting(manifest, 0, budget))
    }

    fn of_summary<'py>(&self, py: Python<'py>, key: &str) -> PyResult<Bound<'py, PyAny>> {
        parsed(py, &json::summary(&self.0.plan)[key])
    }
}

fn parsed<'py>(py: Python<'py>, json: &impl ToString) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (json.to_string(),))
}

/// The plan that a runner would have for these graphs. It takes no device memory, and reads no weight.
#[pyfunction]
pub fn plan(py: Python<'_>, graphs: Vec<PyRef<'_, Graph>>, choices: Choices) -> PyResult<Plan> {
    let graphs = Vec::from_iter(graphs.iter().map(|graph| graph.0.clone()));
    py.detach(|| match choices.planner()?.compile(&graphs, &OwnWeights) {
        Ok(mut program) => {
            program.leave_room(None);
            Ok(Plan::fitting(program.manifest(), program.options().budget))
        }
        Err(failure) => Answer::refused(failure).map(Plan).map_err(raised),
    })
}

/// Gives a plan its curve. `plan_within` takes a budget in bytes, and gives a plan.
#[pyfunction]
pub fn add_curve(plan: &Bound<'_, Plan>, plan_within: &Bound<'_, PyAny>) -> PyResult<()> {
    let within = |budget: Bytes| PyResult::Ok(plan_within.call1((budget.0,))?.cast::<Plan>()?.borrow().0.plan.clone());
    let points = tenure::curve(within)?;
    plan.borrow_mut().0.curve = Some(points);
    Ok(())
}

/// Whether the graph's slots alone are above the budget, so that any plan keeps some on the host.
#[pyfunction]
pub fn state_exceeds_budget(graph: &Graph, choices: Choices) -> PyResult<bool> {
    let state: u64 = graph.0.changed_parameters().map(|parameter| parameter.ty.device_bytes().0).sum();
    Ok(choices.of_library()?.options.budget.is_some_and(|budget| state > budget.0))
}

#[pymethods]
impl Plan {
    /// Whether it meets the budget. If not, it is the smallest plan that was found.
    #[getter]
    fn fits(&self) -> bool {
        self.0.refusal.is_none()
    }

    /// Where it does not fit, a budget that is sure to be met.
    #[getter]
    fn min_budget_bytes(&self) -> Option<u64> {
        self.0.refusal.as_ref().map(|_| self.total_bytes())
    }

    /// What each budget would cost, from the smallest that fits to the plain plan. It needs `curve=True`.
    #[getter]
    fn curve<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.curve.as_ref().map(|points| parsed(py, &json::curve(points))).transpose()
    }

    /// The first step with the most live bytes.
    #[getter]
    fn peak_step(&self) -> usize {
        self.0.plan.timeline().peak()
    }

    /// What each role takes of the arena in that step.
    #[getter]
    fn peak_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.of_summary(py, "peak_bytes")
    }

    #[getter]
    fn layers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.of_summary(py, "layers")
    }

    /// The rows of the first input.
    #[getter]
    fn batch<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.of_summary(py, "batch")
    }

    /// The peak of the arena's live bytes.
    #[getter]
    fn lower_bound_bytes(&self) -> u64 {
        self.0.plan.lower_bound.0
    }

    #[getter]
    fn gradient_bytes(&self) -> u64 {
        self.0.plan.bytes_of(Role::Gradient).0
    }

    /// The host memory that it takes beside the device's. The budget does not bound it.
    #[getter]
    fn host_bytes(&self) -> u64 {
        self.0.plan.host_bytes().0
    }

    /// All that the steps of each run move between the host and the device.
    #[getter]
    fn transferred_bytes(&self) -> u64 {
        self.0.plan.transferred_bytes().0
    }

    /// The weights that each run uploads.
    #[getter]
    fn streamed_bytes(&self) -> u64 {
        self.0.plan.streamed_bytes().0
    }

    #[getter]
    fn dispatches(&self) -> u64 {
        self.0.plan.dispatch_count()
    }

    #[getter]
    fn kernels<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.of_summary(py, "kernels")
    }

    #[getter]
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.of_summary(py, "tensors")
    }

    /// Weights, optimiser, cache, arena and staging together.
    #[getter]
    fn total_bytes(&self) -> u64 {
        self.0.plan.total_bytes().0
    }

    /// The weights that stay on the device.
    #[getter]
    fn weight_bytes(&self) -> u64 {
        self.0.plan.weight_bytes().0
    }

    #[getter]
    fn cache_bytes(&self) -> u64 {
        self.0.plan.bytes_of(Role::Cache).0
    }

    #[getter]
    fn optimizer_bytes(&self) -> u64 {
        self.0.plan.bytes_of(Role::Optimizer).0
    }

    /// Inputs, activations, gradients and outputs share these.
    #[getter]
    fn arena_bytes(&self) -> u64 {
        self.0.plan.bytes_in(Space::Arena).0
    }

    #[getter]
    fn staging_bytes(&self) -> u64 {
        self.0.plan.staging_bytes().0
    }

    /// Of the convolutions and matrix products of one run.
    #[getter]
    fn flops(&self) -> u64 {
        self.0.plan.flops()
    }

    /// The time of one run by the target's speed, which is a rough guide.
    #[getter]
    fn estimated_ms(&self) -> f64 {
        1e3 * self.0.plan.estimated_time().as_secs_f64()
    }

    /// The part of `flops` that is spent to save memory.
    #[getter]
    fn recomputed_flops(&self) -> u64 {
        self.0.plan.recomputed_flops
    }

    /// What was done to fit the budget.
    #[getter]
    fn measures(&self) -> Vec<String> {
        self.0.plan.measures.iter().map(ToString::to_string).collect()
    }

    /// A page to explore, which needs no network.
    fn html(&self) -> String {
        page::render(&self.0, "Memory plan", &text::inputs(&self.0.plan), &Arguments)
    }

    fn __repr__(&self) -> String {
        let heading = self.0.refusal.iter().map(message).chain([format!("Plan for {}", text::inputs(&self.0.plan))]);
        Vec::from_iter(heading.chain(text::summary(&self.0))).join("\n")
    }

    /// A frame keeps the page's styles and script apart from the notebook's.
    fn _repr_html_(&self) -> String {
        let page = self.html().replace('&', "&amp;").replace('"', "&quot;");
        format!(r#"<iframe sandbox="allow-scripts" style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>"#)
    }
}
