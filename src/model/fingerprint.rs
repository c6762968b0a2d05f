//! Tells one model's weights from another's. Feature stores and artifacts keep the result, so how it is computed is
//! part of their formats.

use std::hash::Hasher;

use twox_hash::XxHash64;

use super::{Model, Network, notes};
use crate::Graph;
use crate::failure::{Failure, Result};

impl Model {
    /// Of the network and of the weights that `graph` uses. It is the same for every batch, budget and device, and an
    /// artifact has that of its source.
    pub(crate) fn fingerprint(&self, graph: Option<&Graph>) -> Result<String> {
        let mut hasher = XxHash64::with_seed(0);
        match (&self.network, self.note(notes::FINGERPRINT)) {
            (Network::Artifact(_), Some(noted)) => return Ok(noted),
            (Network::Builtin(builtin), _) => hasher.write(builtin.name.as_bytes()),
            _ => hasher.write(
                &std::fs::read(&self.name)
                    .map_err(|error| Failure::from(error).within(format!("cannot read `{}`", self.name)))?,
            ),
        }
        let mut parameters = graph.map_or(Vec::new(), Graph::used_parameters);
        parameters.sort_by_key(|parameter| &parameter.name);
        for parameter in parameters {
            let values = parameter.load(&self.weights)?;
            if parameter.own_scalar() != Some(&values) {
                hasher.write(&values.to_le_bytes());
            }
        }
        Ok(format!("{:016x}", hasher.finish()))
    }
}
