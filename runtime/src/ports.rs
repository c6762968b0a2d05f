//! Moves a run's inputs to the device, and its results back.

use std::borrow::Cow;
use std::collections::BTreeSet;

use tenure_core::plan::{LEARNING_RATE, Location, Port};
use tenure_core::{Array, Bytes, Encoding, InputError, Plan};

use crate::corner::Corner;
use crate::memory::{DIMS, Memory, OVERFLOW_FLAGS};
use crate::{Error, Outputs};

/// Each array has its port's type.
pub(crate) async fn upload(
    memory: &mut Memory,
    plan: &Plan,
    dims: &[usize],
    arrays: &[(&Port, Array)],
) -> Result<(), Error> {
    refuse_ruinous_rate(plan, arrays)?;
    memory.forget_downloads();
    let mut encoded = Vec::new();
    for (port, array) in arrays {
        let (tensor, corner) = (&plan[port.tensor], Corner::new(&plan[port.tensor], array.shape()));
        let words =
            tensor.encoding.encode(array).map_err(|cause| InputError::Value { name: port.name.clone(), cause })?;
        encoded.push((corner.stretches(), corner.padded(words)));
    }
    if !dims.is_empty() {
        let values: Cow<'_, [u32]> = dims.iter().map(|&value| value as u32).collect();
        encoded.push((vec![(Location { buffer: DIMS, offset: Bytes(0) }, Bytes(4 * values.len() as u64))], values));
    }
    let mut writes = Vec::new();
    for (stretches, words) in &encoded {
        let mut rest: &[u8] = bytemuck::cast_slice(words);
        writes.extend(
            stretches
                .iter()
                .map(|&(location, bytes)| (location, rest.split_off(..bytes.0 as usize).unwrap_or_default())),
        );
    }
    memory.write(&writes).await
}

/// The wanted outputs, unless a half has overflowed or a requirement is not met.
pub(crate) async fn download(
    memory: &mut Memory,
    plan: &Plan,
    dims: &[usize],
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Outputs, Error> {
    let wanted = || plan.outputs.iter().filter(|port| is_wanted(&port.name));
    let ports = plan.requirements.iter().chain(wanted());
    let corners = Vec::from_iter(ports.map(|port| Corner::new(&plan[port.tensor], &plan.type_at(port, dims).shape)));
    let flags = (Location { buffer: OVERFLOW_FLAGS, offset: Bytes(0) }, plan.staging.overflow_flags);
    let mut results = memory.read(&Vec::from_iter(corners.iter().flat_map(Corner::stretches).chain([flags]))).await?;
    // An overflow comes first, since its NaN fails other checks too.
    refuse_overflow(plan, &results.pop().unwrap_or_default())?;
    let mut stretches = results.into_iter();
    let mut results = corners.iter().map(|corner| corner.cropped(&mut stretches));
    if let Some((unmet, _)) = plan.requirements.iter().zip(&mut results).find(|(_, holds)| holds[0] == 0) {
        return Err(Error::Value(unmet.name.clone()));
    }
    let outputs = wanted().zip(results).map(|(port, words)| {
        let array = Encoding::decode_plain(plan.type_at(port, dims), words);
        Ok((port.name.clone(), array.map_err(|error| Error::Driver(error.to_string()))?))
    });
    outputs.collect::<Result<_, _>>().map(Outputs)
}

fn refuse_overflow(plan: &Plan, flags: &[u32]) -> Result<(), Error> {
    let Some(first) = flags.iter().position(|&flag| flag != 0) else { return Ok(()) };
    // A plan that was added later may have more such kernels than there are flags.
    let flagged = plan.dispatches().into_iter().zip(plan.overflow_flags());
    let layers =
        flagged.filter(|it| it.1 == Some(Bytes(4 * first as u64))).map(|((dispatch, _), _)| dispatch.layer.clone());
    Err(Error::Overflow { layers: Vec::from_iter(BTreeSet::from_iter(layers)) })
}

/// The step's loss would be finite, so its own check would let the update spoil every weight.
fn refuse_ruinous_rate(plan: &Plan, arrays: &[(&Port, Array)]) -> Result<(), Error> {
    let rates = arrays.iter().filter(|(port, _)| port.name == LEARNING_RATE && !plan.handovers.is_empty());
    if rates.filter_map(|(_, rate)| rate.as_floats()).flatten().all(|rate| rate.is_finite()) {
        return Ok(());
    }
    Err(Error::Value(format!("`{LEARNING_RATE}` is NaN or infinite, so no step was taken; give a finite number")))
}
