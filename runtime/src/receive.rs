//! Loads an artifact while it arrives. The host holds one piece of it at a time, besides the weights that stay there.

use tenure_core::plan::{Location, Space};
use tenure_core::{ArtifactStream, Bytes, Plan, SharedBytes, Source};

use crate::memory::Memory;
use crate::{Device, Engine, Error};

impl Engine {
    /// Pipelines are built after `compiled`, which lets a caller have the driver compile their shaders meanwhile.
    pub async fn receive(
        mut file: ArtifactStream<impl Source>,
        device: &Device,
        compiled: impl Future<Output = ()>,
    ) -> Result<Self, Error> {
        let manifest = file.manifest().clone();
        let (plan, mut engine) = (&manifest.plans[0], Self::allocate(&manifest, &device.into()).await?);
        engine.memory.host.add_buffers(plan, plan.bytes_in(Space::Streamed))?;
        device.guarded(plan.total_bytes(), receive_residents(&mut file, plan, &mut engine.memory)).await?;
        file.finish().await?;
        compiled.await;
        engine.take_new_plans(&manifest, std::iter::empty(), Bytes(0), |_, _| {}).await?;
        Ok(engine)
    }
}

async fn receive_residents(
    file: &mut ArtifactStream<impl Source>,
    plan: &Plan,
    memory: &mut Memory,
) -> Result<(), Error> {
    let mut piece = vec![0; plan.staging.upload_slot.0 as usize];
    for (location, length) in file.residents().to_vec() {
        if plan.buffers[location.buffer].space == Space::Streamed {
            let mut weight =
                bytemuck::try_zeroed_vec(length).map_err(|()| Error::OutOfHostMemory(plan.host_bytes()))?;
            file.read(&mut weight).await?;
            memory.host.keep_weight(location, SharedBytes::all_of(weight));
            continue;
        }
        for start in (0..length).step_by(piece.len()) {
            let count = piece.len().min(length - start);
            file.read(&mut piece[..count]).await?;
            memory.write(&[(Location { offset: location.offset + start as u64, ..location }, &piece[..count])]).await?;
        }
    }
    Ok(())
}
