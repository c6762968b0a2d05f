//! Tells one model's weights from another's. Feature stores and artifacts keep the result, so how it is computed is
//! part of their formats.

use std::hash::Hasher;

use crate::Graph;
use anyhow::{Context, Result};
use twox_hash::XxHash64;

use crate::cli::model::{FINGERPRINT_NOTE, Model, Network};

/// Of the network and of the weights that `graph` uses. It is the same for every batch, budget and device, and an
/// artifact has that of its source.
pub fn fingerprint(model: &Model, graph: Option<&Graph>) -> Result<String> {
    let mut hasher = XxHash64::with_seed(0);
    match (&model.network, model.note(FINGERPRINT_NOTE)) {
        (Network::Artifact(_), Some(noted)) => return Ok(noted),
        (Network::Builtin(builtin), _) => hasher.write(builtin.name.as_bytes()),
        _ => hasher.write(&std::fs::read(&model.name).with_context(|| format!("cannot read `{}`", model.name))?),
    }
    let mut parameters = graph.map_or(Vec::new(), Graph::used_parameters);
    parameters.sort_by_key(|parameter| &parameter.name);
    for parameter in parameters {
        let values = parameter.load(&model.weights)?;
        if parameter.own_scalar() != Some(&values) {
            hasher.write(&values.to_le_bytes());
        }
    }
    Ok(format!("{:016x}", hasher.finish()))
}
