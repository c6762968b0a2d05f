//! Plans a model's memory, with no device and no download.

use std::path::PathBuf;

use super::compiled::Compiled;
use super::results::{ResultKind, check_replaceable, holds};
use super::shader_files::ShaderFiles;
use crate::data::write_atomically;
use crate::failure::Result;
use crate::limits::MAX_ELEMENTS;
use crate::plan::Port;
use crate::view::{page, text};
use crate::{Choices, Gradients, Manifest, Model, ModelSource, Plan, Planner, Sizes, Type, WeightUse};

const PAGE: ResultKind =
    ResultKind { description: "page that `tenure plan` wrote", is_one: |_, start| holds(start, page::MARK) };

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Planning {
    pub model: ModelSource,
    pub sizes: Sizes,
    pub gradients: Gradients,
    /// Where to write the plan as a page.
    pub page: Option<PathBuf>,
    /// Where to write each shader, as `PLAN-SHADER.wgsl`.
    pub shader_folder: Option<PathBuf>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Planned {
    pub manifest: Manifest,
    /// The position of the plan for the asked sizes.
    pub asked: usize,
    /// That plan's inputs, and what it was compiled for.
    pub subtitle: String,
}

impl Planned {
    pub fn plan(&self) -> &Plan {
        &self.manifest.plans[self.asked]
    }
}

impl Planning {
    pub fn new(model: impl Into<ModelSource>) -> Self {
        Self {
            model: model.into(),
            sizes: Sizes::default(),
            gradients: Gradients::default(),
            page: None,
            shader_folder: None,
        }
    }

    pub fn run(&self, choices: &Choices) -> Result<Planned> {
        self.page.iter().try_for_each(|page| check_replaceable(page, PAGE, &self.model.files()))?;
        let weight_use = if choices.tune { WeightUse::RandomByDefault } else { WeightUse::Unused };
        let planned = match self.model.language_model(weight_use, &*choices.monitor)? {
            Some(model) => {
                self.sizes.refuse_any(&self.gradients)?;
                let planner = choices.planner()?;
                let compiled = Compiled::of_language(&model, &planner)?;
                let subtitle = format!("a token in a context of {}, {}", model.context, origin(&compiled, &planner));
                Planned { manifest: compiled.manifest().clone(), asked: 0, subtitle }
            }
            None => {
                self.planned(&self.model.open(weight_use, &choices.monitor)?.taken_as_it_is(), choices.planner()?)?
            }
        };
        ShaderFiles::new(&planned.manifest, self.shader_folder.as_deref())?.write()?;
        if let Some(path) = &self.page {
            let page = page::render(planned.plan(), &self.model.name, &planned.subtitle);
            write_atomically(path, |file| file.write_all(page.as_bytes()))?;
        }
        Ok(planned)
    }

    fn planned(&self, model: &Model, mut planner: Planner) -> Result<Planned> {
        let specs = model.inputs();
        let graphs_for = |sizes: &Sizes| self.gradients.graphs(model, &sizes.variants(&specs)?);
        let sizes = self.sizes.settled(&mut planner, (self.gradients.batch_step(), MAX_ELEMENTS), graphs_for)?;
        let variants = sizes.variants(&specs)?;
        let compiled = Compiled::of(model, &self.gradients, &variants, &planner)?;

        let (manifest, types) = (compiled.manifest().clone(), variants[0].resolve(&specs).unwrap_or_default());
        let is_asked = |plan: &Plan| {
            let takes = |(port, ty): (&Port, &Type)| plan.spec_of(port).check(ty).is_ok();
            plan.inputs.len() == types.len() && plan.inputs.iter().zip(&types).all(takes)
        };
        let asked = manifest.plans.iter().position(is_asked).unwrap_or(0);
        let subtitle = format!("{}, {}", text::inputs(&manifest.plans[asked]), origin(&compiled, &planner));
        Ok(Planned { subtitle, manifest, asked })
    }
}

fn origin(compiled: &Compiled<'_>, planner: &Planner) -> String {
    match compiled {
        Compiled::Earlier(_) => "as compiled".into(),
        Compiled::Now { .. } => format!("for {}", planner.target_name),
    }
}
