//! The runtime as a wasm module. Only the scripts in `package/` call it, one call at a time.

#![cfg(target_family = "wasm")]

mod description;
mod error;
mod tensor;

use std::io;

use js_sys::Uint8Array;
use tenure_core::ArtifactStream;
use tenure_runtime::{Device, Engine, Error, wgpu};
use wasm_bindgen::prelude::*;

use self::error::Failure;
use self::tensor::Tensor;

#[wasm_bindgen]
extern "C" {
    /// What `load` has made ready.
    pub type Loader;
    /// The next bytes of the file: at most so many, and none at its end.
    #[wasm_bindgen(method, catch)]
    async fn read(this: &Loader, most: usize) -> Result<Uint8Array, JsValue>;
    /// Tells what the header says. It settles when the browser has compiled the shaders.
    #[wasm_bindgen(method)]
    fn begin(this: &Loader, length: f64, shaders: Vec<String>) -> js_sys::Promise;
}

#[wasm_bindgen]
pub struct Runner {
    engine: Engine,
    description: String,
}

#[wasm_bindgen]
pub async fn open(loader: Loader) -> Result<Runner, Failure> {
    // A panic would otherwise look like a failed allocation, which ends in the same trap.
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&panic.to_string())));
    let source = async |buffer: &mut [u8]| {
        // The loader keeps the cause.
        let bytes = loader.read(buffer.len()).await.or(Err(io::ErrorKind::Other))?;
        bytes.copy_to(&mut buffer[..bytes.length() as usize]);
        Ok(bytes.length() as usize)
    };
    let file = ArtifactStream::open(source).await.map_err(Error::from)?;
    let description = description::of(&file).to_string();
    let shaders = file.manifest().plans.iter().flat_map(|plan| plan.shaders.clone()).collect();
    let compiled = loader.begin(file.length().0 as f64, shaders);
    let engine = Engine::receive(file, &lent_device().await?, async { _ = compiled.await }).await?;
    Ok(Runner { engine, description })
}

#[wasm_bindgen]
impl Runner {
    /// As JSON.
    pub fn description(&self) -> String {
        self.description.clone()
    }

    /// `goes_on` is asked between submissions.
    pub async fn run(
        &mut self,
        inputs: Vec<Tensor>,
        wanted: Vec<String>,
        goes_on: js_sys::Function,
    ) -> Result<Vec<Tensor>, Failure> {
        let inputs =
            inputs.into_iter().map(|it| it.into_input(self.engine.manifest())).collect::<Result<Vec<_>, _>>()?;
        let inputs = Vec::from_iter(inputs.iter().map(|(name, array)| (name.as_str(), array)));
        let is_wanted = |name: &str| wanted.iter().any(|it| it == name);
        let goes_on = || goes_on.call0(&JsValue::NULL).is_ok_and(|answer| answer.is_truthy());
        let outputs = self.engine.run(|_| true, &inputs, is_wanted, goes_on).await?;
        Ok(outputs.into_iter().map(|(name, array)| Tensor::of(&name, &array)).collect())
    }

    #[wasm_bindgen(js_name = readState)]
    pub async fn read_state(&mut self, name: String) -> Result<Tensor, Failure> {
        Ok(Tensor::of(&name, &self.engine.read_state(&name).await?))
    }

    #[wasm_bindgen(js_name = resetCaches)]
    pub async fn reset_caches(&mut self) -> Result<(), Failure> {
        Ok(self.engine.reset_caches().await?)
    }
}

/// wgpu cannot adopt a device. It asks the `navigator` of its scope, which answers with the one that `load` has chosen.
async fn lent_device() -> Result<Device, Error> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapter = instance.request_adapter(&Default::default()).await.or(Err(Error::NoAdapter))?;
    let (device, queue) = adapter.request_device(&Default::default()).await.or(Err(Error::NoAdapter))?;
    Ok(Device::from_wgpu(device, queue))
}
