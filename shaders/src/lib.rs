//! Tenure's WGSL templates and their typed parameters. A template holds a kernel's loop structure; the compiler
//! supplies, as lists of statements, the bodies of the functions that load operands and store results.

mod extent;
mod structure;

use std::sync::LazyLock;

pub use extent::{Extent, Wgsl};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use serde::Serialize;
pub use structure::{
    Attending, ColumnSums, Gate, InnerProduct, MatrixUse, Operand, ProductLoops, ReadAhead, Sharing, Softmax, Stage,
    Structure, Team, Transposed,
};

static TEMPLATES: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    macro_rules! add {
        ($($name:literal),*) => {$(
            environment.add_template($name, include_str!(concat!("../wgsl/", $name))).expect("the template parses");
        )*};
    }
    add!("prelude.wgsl", "extent.wgsl", "scalar.wgsl", "map.wgsl", "reduce.wgsl", "row_wise.wgsl", "stage.wgsl");
    add!(
        "product.wgsl",
        "product_registers.wgsl",
        "product_staged.wgsl",
        "product_workgroup.wgsl",
        "product_matrices.wgsl",
        "attention.wgsl"
    );
    environment
});

#[derive(Debug, Serialize)]
pub struct Shader {
    pub bindings: Vec<Binding>,
    /// The functions of `scalar.wgsl` that the bodies call.
    pub helpers: Vec<&'static str>,
    /// Workgroups are numbered row by row in a grid of this width, since one dimension may not hold them all.
    pub grid_width: usize,
    /// Where each launch computes only the last row of its grid: the number after those of all workgroups.
    pub idle_number: Option<usize>,
    /// Whether it takes the values of the dimensions, in the binding after all others.
    pub reads_dims: bool,
    /// Computes and stores the results of one item, or of four columns of a product's row.
    pub finish: Vec<String>,
    #[serde(flatten)]
    pub structure: Structure,
}

#[derive(Debug, Serialize)]
pub struct Binding {
    pub name: String,
    /// The WGSL type of the array's elements.
    pub element: &'static str,
    pub is_writable: bool,
}

impl Shader {
    pub fn render(&self) -> Result<String, minijinja::Error> {
        #[derive(Serialize)]
        struct Context<'a> {
            #[serde(flatten)]
            shader: &'a Shader,
            workgroup_size: usize,
            /// The entry point's parameter for `workgroup_number`.
            group: &'static str,
        }
        let group = if self.idle_number.is_some() { "group: Group" } else { "@builtin(workgroup_id) group: vec3<u32>" };
        let context = Context { shader: self, workgroup_size: self.structure.workgroup_size(), group };
        TEMPLATES.get_template(self.structure.template())?.render(Serde(context))
    }
}
