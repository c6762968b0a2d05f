use pyo3::prelude::*;
use tenure::plan::{Role, Space};
use tenure::view::{page, text};

/// All the device memory that a model takes, and what runs in it. It draws itself in a notebook.
#[pyclass(frozen, module = "tenure")]
pub struct Plan(pub tenure::Plan);

#[pymethods]
impl Plan {
    /// Weights, optimiser, arena and staging together.
    #[getter]
    fn total_bytes(&self) -> u64 {
        self.0.total_bytes().0
    }

    /// The weights that stay on the device.
    #[getter]
    fn weight_bytes(&self) -> u64 {
        self.0.weight_bytes().0
    }

    #[getter]
    fn optimizer_bytes(&self) -> u64 {
        self.0.bytes_of(Role::Optimizer).0
    }

    /// Inputs, activations, gradients and outputs share these.
    #[getter]
    fn arena_bytes(&self) -> u64 {
        self.0.bytes_in(Space::Arena).0
    }

    #[getter]
    fn staging_bytes(&self) -> u64 {
        self.0.staging_bytes().0
    }

    /// Of the convolutions and matrix products of one run.
    #[getter]
    fn flops(&self) -> u64 {
        self.0.flops()
    }

    /// The time of one run by the target's speed, which is a rough guide.
    #[getter]
    fn estimated_ms(&self) -> f64 {
        1e3 * self.0.estimated_time().as_secs_f64()
    }

    /// The part of `flops` that is spent to save memory.
    #[getter]
    fn recomputed_flops(&self) -> u64 {
        self.0.recomputed_flops
    }

    /// What was done to fit the budget.
    #[getter]
    fn measures(&self) -> Vec<String> {
        self.0.measures.iter().map(ToString::to_string).collect()
    }

    /// A page to explore, which needs no network.
    fn html(&self) -> String {
        page::render(&self.0, "Memory plan", &text::inputs(&self.0))
    }

    fn __repr__(&self) -> String {
        format!("Plan for {}\n{}", text::inputs(&self.0), text::summary(&self.0).join("\n"))
    }

    /// A frame keeps the page's styles and script apart from the notebook's.
    fn _repr_html_(&self) -> String {
        let page = self.html().replace('&', "&amp;").replace('"', "&quot;");
        format!(r#"<iframe sandbox="allow-scripts" style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>"#)
    }
}
