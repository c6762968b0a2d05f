//! Plans a model's memory, with no device and no download.

use std::path::PathBuf;
use std::sync::Arc;

use super::compiled::Compiled;
use super::results::{ResultKind, check_replaceable, holds};
use super::shader_files::ShaderFiles;
use crate::data::write_atomically;
use crate::failure::{Failure, Result};
use crate::limits::MAX_ELEMENTS;
use crate::model::language::{Body, LanguageModel};
use crate::monitor::{Silent, Unit};
use crate::plan::Port;
use crate::view::{Answer, page, text};
use crate::{
    Artifact, Choices, CurvePoint, Gradients, Manifest, Model, ModelSource, Network, PlainWords, Plan, Planner, Remedy,
    Setting, Sizes, Type, WeightUse, Words,
};

const PAGE: ResultKind =
    ResultKind { description: "page that `tenure plan` wrote", is_one: |_, start| holds(start, page::MARK) };

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Planning {
    pub model: ModelSource,
    pub sizes: Sizes,
    pub gradients: Gradients,
    /// Whether to find out what each budget would cost.
    pub curve: bool,
    /// Where to write the plan as a page, also if nothing fits.
    pub page: Option<PathBuf>,
    /// Where to write each shader, as `PLAN-SHADER.wgsl`.
    pub shader_folder: Option<PathBuf>,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Planned {
    /// With the plan for the asked sizes.
    pub answer: Answer,
    /// That plan's inputs, and what it was compiled for.
    pub subtitle: String,
    /// All plans, where they fit.
    pub manifest: Option<Manifest>,
}

impl Planned {
    pub fn plan(&self) -> &Plan {
        &self.answer.plan
    }
}

#[allow(clippy::large_enum_variant, reason = "there is one")]
enum Subject {
    Model(Model),
    Language(LanguageModel),
}

impl Subject {
    fn artifact(&self) -> Option<&Artifact> {
        match self {
            Self::Model(Model { network: Network::Artifact(artifact), .. })
            | Self::Language(LanguageModel { body: Body::Artifact(artifact), .. }) => Some(artifact),
            _ => None,
        }
    }
}

impl Planning {
    pub fn new(model: impl Into<ModelSource>) -> Self {
        Self {
            model: model.into(),
            sizes: Sizes::default(),
            gradients: Gradients::default(),
            curve: false,
            page: None,
            shader_folder: None,
        }
    }

    /// It fails where nothing fits.
    pub fn run(&self, choices: &Choices) -> Result<Planned> {
        let mut planned = self.answer(choices, &PlainWords)?;
        planned.answer.refusal.take().map_or(Ok(planned), Err)
    }

    /// Where nothing fits, this has the smallest plan and the refusal. The page's advice is in these `words`.
    pub fn answer(&self, choices: &Choices, words: &dyn Words) -> Result<Planned> {
        self.page.iter().try_for_each(|page| check_replaceable(page, PAGE, &self.model.files()))?;
        let subject = self.subject(choices)?;
        let mut planner = choices.planner()?;
        let (sizes, (mut answer, manifest)) = match self.settled(&subject, &mut planner) {
            Ok(sizes) => {
                let compiled = self.compiled(&subject, &sizes, &planner)?;
                (sizes, compiled)
            }
            // Not even the least batch fits.
            Err(failure) => {
                (self.sizes.with_rows(Some(self.gradients.batch_step())), (Answer::refused(failure)?, None))
            }
        };
        if self.curve {
            // The largest batch was kept whole, which a budget need not do.
            planner.options.whole_batch = choices.options.whole_batch;
            answer.curve = Some(self.curve(&subject, &sizes, planner.clone())?);
        }

        let what = match &subject {
            Subject::Model(_) => text::inputs(&answer.plan),
            Subject::Language(model) => format!("a token in a context of {}", model.context),
        };
        let origin = subject.artifact().map_or(format!("for {}", planner.target_name), |_| "as compiled".into());
        let subtitle = format!("{what}, {origin}");
        if let Some(manifest) = &manifest {
            ShaderFiles::new(manifest, self.shader_folder.as_deref())?.write()?;
        }
        if let Some(path) = &self.page {
            let page = page::render(&answer, &self.model.name, &subtitle, words);
            write_atomically(path, |file| file.write_all(page.as_bytes()))?;
        }
        Ok(Planned { answer, subtitle, manifest })
    }

    fn subject(&self, choices: &Choices) -> Result<Subject> {
        let weight_use = if choices.tune { WeightUse::RandomByDefault } else { WeightUse::Unused };
        let subject = match self.model.language_model(weight_use, &*choices.monitor)? {
            Some(model) => self.sizes.refuse_any(&self.gradients).map(|()| Subject::Language(model))?,
            None => Subject::Model(self.model.open(weight_use, &choices.monitor)?.taken_as_it_is()),
        };
        if self.curve && subject.artifact().is_some() {
            let remedies = [Remedy::other("the model that it was compiled from"), Remedy::Omit(Setting::Curve)];
            return Err(Failure::settings("an artifact's plan is fixed, so it has no curve").trying(remedies));
        }
        if self.curve && choices.tune {
            let problem = "a curve's times are estimates, which tuning does not change";
            return Err(Failure::settings(problem).trying([Remedy::Omit(Setting::Tune)]));
        }
        Ok(subject)
    }

    /// With the largest batch, if that is asked for.
    fn settled(&self, subject: &Subject, planner: &mut Planner) -> Result<Sizes> {
        let Subject::Model(model) = subject else { return Ok(self.sizes.clone()) };
        let specs = model.inputs();
        let graphs_for = |sizes: &Sizes| self.gradients.graphs(model, &sizes.variants(&specs)?);
        self.sizes.settled(planner, (self.gradients.batch_step(), MAX_ELEMENTS), graphs_for)
    }

    /// With all plans, where they fit.
    fn compiled(&self, subject: &Subject, sizes: &Sizes, planner: &Planner) -> Result<(Answer, Option<Manifest>)> {
        // An artifact has its plan whatever the budget.
        let (budget, mut planner) = (planner.options.budget, planner.clone());
        planner.options.budget = budget.filter(|_| subject.artifact().is_none());
        let (compiled, types) = match subject {
            Subject::Language(model) => (Compiled::of_language(model, &planner), Vec::new()),
            Subject::Model(model) => {
                let specs = model.inputs();
                let variants = sizes.variants(&specs)?;
                let types = variants[0].resolve(&specs).unwrap_or_default();
                (Compiled::of(model, &self.gradients, &variants, &planner), types)
            }
        };
        let manifest = match compiled {
            Ok(compiled) => compiled.manifest().clone(),
            Err(failure) => return Ok((Answer::refused(failure)?, None)),
        };
        let is_asked = |plan: &Plan| {
            let takes = |(port, ty): (&Port, &Type)| plan.spec_of(port).check(ty).is_ok();
            plan.inputs.len() == types.len() && plan.inputs.iter().zip(&types).all(takes)
        };
        let mut answer = Answer::fitting(&manifest, manifest.plans.iter().position(is_asked).unwrap_or(0), budget);
        answer.refusal = subject.artifact().and_then(|artifact| Compiled::check_fits(artifact, budget).err());
        let manifest = answer.refusal.is_none().then_some(manifest);
        Ok((answer, manifest))
    }

    fn curve(&self, subject: &Subject, sizes: &Sizes, mut planner: Planner) -> Result<Vec<CurvePoint>> {
        let progress = std::mem::replace(&mut planner.monitor, Arc::new(Silent)).begin("", Unit::Nothing);
        let mut count = 0;
        crate::curve(|budget| {
            count += 1;
            progress.describe(format!("the curve: planning for budget {count}"));
            planner.options.budget = Some(budget);
            self.compiled(subject, sizes, &planner).map(|(answer, _)| answer.plan)
        })
    }
}
