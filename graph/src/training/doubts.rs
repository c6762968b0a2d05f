//! Refuses gradients and updates of an imported graph that may not be those of its source model.

use std::collections::BTreeSet;

use tenure_core::shape::join;
use tenure_core::{Diagnosis, Remedy, Setting};

use crate::ir::{Doubt, DoubtKind, Graph, NodeId};

/// How many names a message shows.
const SHOWN: usize = 8;

impl Graph {
    /// Takes the file's tensors as they are.
    pub fn without_doubts(self) -> Self {
        Self { doubts: Vec::new(), ..self }
    }

    /// `asked` are the names that were given, and `chosen` the tensors that they stand for. One's own name overrules a doubt.
    pub(super) fn refuse_doubts(&self, asked: &[String], chosen: &[NodeId], trains: bool) -> Result<(), Diagnosis> {
        let chosen = BTreeSet::from_iter(chosen.iter().map(|&id| self.name_of(id)));
        let is_covered = |name: &str| asked.is_empty() || asked.iter().any(|layer| is_within(name, layer));
        let doubted = |cause: DoubtKind| {
            let is_open =
                |doubt: &&Doubt| doubt.cause == cause && is_covered(&doubt.name) && !asked.contains(&doubt.name);
            BTreeSet::from_iter(self.doubts.iter().filter(is_open).map(|doubt| &doubt.name))
        };
        if let Some(name) = doubted(DoubtKind::Rewritten).first() {
            let problem = format!(
                "the exporter has folded or merged weights, such as `{name}`, so the gradients would be another model's"
            );
            let as_they_are = Remedy::set(Setting::Wrt, "NAME").to("take a tensor as it is");
            return Err(Diagnosis::new(problem).trying([export_whole(), as_they_are]));
        }
        let unmarked = Vec::from_iter(doubted(DoubtKind::Unmarked).into_iter().filter(|&name| chosen.contains(name)));
        if !trains || unmarked.is_empty() {
            return Ok(());
        }
        let clear = chosen.iter().filter(|name| !unmarked.contains(name));
        let layers = BTreeSet::from_iter(clear.map(|name| widest_layer(name, &unmarked)));
        let problem = format!("the file does not say whether these are weights or buffers: {}", listed(&unmarked));
        let the_others = Vec::from_iter(layers.into_iter().map(|layer| Remedy::set(Setting::Wrt, layer)));
        let mut remedies = vec![export_whole()];
        remedies.push(if the_others.is_empty() {
            Remedy::set(Setting::Wrt, "NAME").to("name what to train")
        } else {
            Remedy::Together(the_others).to("train only the others")
        });
        Err(Diagnosis::new(problem).trying(remedies))
    }
}

fn is_within(name: &str, layer: &str) -> bool {
    name.strip_prefix(layer).is_some_and(|rest| rest.starts_with('.'))
}

/// The outermost layer around `name` that holds none of `others`, or the name itself.
fn widest_layer<'a>(name: &'a str, others: &[&String]) -> &'a str {
    let mut layers = name.match_indices('.').map(|(end, _)| &name[..end]);
    layers.find(|layer| !others.iter().any(|other| is_within(other, layer))).unwrap_or(name)
}

fn export_whole() -> Remedy {
    Remedy::other("exporting it with torch.onnx.export(..., optimize=False), without dynamo=False")
}

fn listed(names: &[&String]) -> String {
    let more = names.len().saturating_sub(SHOWN);
    let rest = (more > 0).then(|| format!("and {more} more"));
    join(names.iter().take(SHOWN).map(|name| format!("`{name}`")).chain(rest), ", ")
}
